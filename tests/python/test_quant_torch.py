"""The quantised torch.ops, and FlatQuantLinear."""

import copy

import pytest

torch = pytest.importorskip("torch")

import slantile as st  # noqa: E402
from slantile.torch import FlatQuantLinear, flat_factors  # noqa: E402

ops = torch.ops.slantile
FORMATS = ("int4", "int8", "mxfp4")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def factor(size):
    """Well conditioned, but neither symmetric nor orthogonal."""
    return torch.linalg.qr(torch.randn(size, size)).Q * (torch.rand(size) + 0.75)


def fake_quant(z, format):
    if format != "mxfp4":
        qmax = 7 if format == "int4" else 127
        scale = z.abs().amax(-1, keepdim=True) / qmax
        return (z / scale).round().clamp(-qmax - 1, qmax) * scale
    blocks = z.unflatten(-1, (-1, 32))
    scale = 2.0 ** (blocks.abs().amax(-1, keepdim=True).frexp().exponent - 3)
    # Even codes come first, and so win ties.
    grid = torch.cat([E2M1[::2], E2M1[1::2]])
    nearest = grid[((blocks / scale).abs()[..., None] - grid).abs().argmin(-1)]
    return (nearest * blocks.sign() * scale).flatten(-2)


def fake_layer(x, linear, p1, p2, format):
    shape = (len(p1), len(p2))
    t = (x.unflatten(-1, shape).double() @ p2.double()).to(x.dtype)
    z = p1.double() @ t.double()
    w = (
        p1.double().inverse().T
        @ linear.weight.unflatten(-1, shape).double()
        @ p2.double().inverse().T
    )
    xq = fake_quant(z.flatten(-2).float(), format)
    wq = fake_quant(w.flatten(-2).float(), "int4" if format == "int8" else format)
    return xq @ wq.T + linear.bias.float()


def relative_error(got, expected):
    return ((got.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("format", FORMATS)
def test_operators_match_the_functions_and_pass_opcheck(format):
    x, p1, p2, bias = torch.randn(4, 5, 7), factor(5), factor(7), torch.randn(20)
    xq = st.flat_quant(x, p1, p2, format=format)
    wq = st.quantize(torch.randn(20, 35), "int4" if format == "int8" else format)
    product = st.quant_matmul(xq, wq, bias=bias, out_dtype=torch.bfloat16)
    calls = [
        (ops.flat_quant, (x, p1, p2, format), xq),
        (ops.flat_quant, (x.view(2, 2, 35), p1, p2, format), xq),
        (ops.flat_quant, (x, p1, None, format), st.flat_quant(x, p1, format=format)),
        (ops.quantize, (x, format), st.quantize(x, format)),
        (ops.dequantize, (xq.codes, xq.scales, format, 35), st.dequantize(xq)),
    ]
    for w in (wq, st.pack(wq)):
        fields = (xq.codes, xq.scales, w.codes, w.scales)
        calls.append((ops.quant_matmul, (*fields, format, [20, 35], bias, torch.bfloat16), product))
    for op, arguments, expected in calls:
        if isinstance(expected, st.Quantized):
            expected = (expected.codes, expected.scales)
        torch.testing.assert_close(op(*arguments), expected, rtol=0, atol=0)
        torch.library.opcheck(op, arguments)


@pytest.mark.parametrize("with_p2", [True, False])
def test_the_inverses_are_folded_into_the_weights(with_p2):
    linear, x = torch.nn.Linear(96, 50), torch.randn(3, 8, 96)
    p1, p2 = factor(8), factor(12) if with_p2 else torch.eye(12)
    # Weights that fold to whole codes, so that only the 8-bit activations are rounded.
    codes = torch.randint(-7, 8, (50, 8, 12)).float()
    codes[:, 0, 0] = 7
    linear.weight.data = (p1.T @ codes @ p2.T).flatten(1)
    layer = FlatQuantLinear.from_linear(linear, p1, p2 if with_p2 else None, format="int8")
    assert relative_error(layer(x), linear(x)) < 0.01


@pytest.mark.model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_activations_match_fake_quantisation(dtype):
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, num_hidden_layers=3)
    text = "A few channels of a language model carry values far larger than all of the others."
    block, captured = model.layers[2], {}
    for linear in (block.self_attn.q_proj, block.mlp.down_proj):
        linear.register_forward_pre_hook(lambda module, args: captured.update({module: args[0]}))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))

    assert len(captured) == 2
    for linear, activations in captured.items():
        linear.bias = torch.nn.Parameter(0.01 * torch.randn(linear.out_features))
        linear, x = linear.requires_grad_(False).to(dtype), activations.to(dtype)
        exact = x.float() @ linear.weight.float().T + linear.bias.float()
        p1, p2 = (factor(size).to(dtype) for size in flat_factors(linear.in_features))
        for format in FORMATS:
            result = FlatQuantLinear.from_linear(linear, p1, p2, format=format)(x)
            expected = fake_layer(x, linear, p1, p2, format)
            # Sums in float32 move the rare value that lies on a boundary to the next code.
            assert relative_error(result, expected) < 3e-3
            assert relative_error(expected, exact) > 1e-2  # so a wrong quantiser would show


def small_layer(format="int4"):
    return FlatQuantLinear.from_linear(torch.nn.Linear(40, 19), factor(5), factor(8), format=format)


@pytest.mark.parametrize("format", FORMATS)
def test_state_dict_copies_and_casts(format):
    layer, other, x = small_layer(format), small_layer(format), torch.randn(4, 40)
    assert not torch.equal(other(x), layer(x))
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))
    narrow = copy.deepcopy(layer).bfloat16()
    assert torch.equal(narrow.weight_scales, layer.weight_scales)
    assert narrow(x.bfloat16()).dtype == torch.bfloat16
    assert layer(x[0]).shape == (19,)
    assert layer(x[:0]).shape == (0, 19)


def test_autocast_may_change_the_type_of_the_input():
    layer, x = small_layer(), torch.randn(4, 40).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), layer(x.float()).bfloat16())


@pytest.mark.parametrize("compiled", [False, True])
def test_forward_works_anywhere_and_backward_is_refused(compiled):
    layer, x = small_layer(), torch.randn(2, 3, 40)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    assert torch.equal(call(x), layer(x))
    result = call(x.requires_grad_())
    with pytest.raises(RuntimeError, match="no gradient"):
        result.sum().backward()


def test_mistakes_are_reported_when_the_layer_is_made():
    linear, p1, p2 = torch.nn.Linear(40, 19), factor(5), factor(8)
    make = FlatQuantLinear.from_linear
    for call, message in [
        (lambda: make(linear, p1, p1), "40.*5, 5"),
        (lambda: make(linear, torch.ones(5, 5), p2), "p1 is singular"),
        (lambda: make(linear, p1, p2 * torch.nan), "p2 is .*not finite"),
        (lambda: make(linear, p1, p2, weight_clip_ratio=2), "weight_clip_ratio is 2"),
        (lambda: make(linear, p1, p2, format="mxfp4", clip_ratio=0.9), "clip_ratio"),
        (lambda: FlatQuantLinear(small_layer().weight, p1, p2, format="mxfp4"), "wq is int4"),
        (lambda: small_layer()(torch.randn(5, 8)), r"\[5, 8\]; expected \[..., 40\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
