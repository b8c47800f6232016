"""The row-wise operators beside PyTorch's and transformers', and as torch.ops.slantile.*"""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import slantile as st  # noqa: E402
import slantile.torch  # noqa: E402

F = torch.nn.functional
ops = torch.ops.slantile
ACTIVATIONS = {
    "none": torch.clone,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + weight_offset, eps)


def rope(x, cos, sin, interleaved=False):
    pairs = torch.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    if cos.ndim == 3:
        cos, sin = cos[:, None], sin[:, None]
    result = x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., second] * cos + x[..., first] * sin
    return result


def rope_table(positions, frequencies, scale):
    angles = positions[..., None] * frequencies
    return angles.cos() * scale, angles.sin() * scale


REFERENCES = {
    "rms_norm": rms_norm,
    "layer_norm": lambda x, weight=None, bias=None: F.layer_norm(x, x.shape[-1:], weight, bias),
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "log_softmax": lambda x, axis=-1: x.log_softmax(axis),
    "activate": lambda x, function, up=1: ACTIVATIONS[function](x) * up,
    "rope": rope,
    "rope_table": rope_table,
}
# A tuple among the arguments is the shape of a random tensor.
CASES = [
    ("rms_norm", [(2, 3, 7)]),
    ("rms_norm", [(2, 3, 7), (7,), 0.1, 1.0]),
    ("layer_norm", [(7,), None, (7,)]),
    ("layer_norm", [(2, 3, 7), (7,), (7,)]),
    ("softmax", [(2, 3, 7), 1]),
    ("log_softmax", [(3, 7)]),
    ("activate", [(3, 7), "silu"]),
    *[("activate", [(3, 7), function, (3, 7)]) for function in ACTIVATIONS],
    ("rope", [(2, 2, 3, 8), (3, 4), (3, 4)]),
    ("rope", [(2, 2, 3, 9), (2, 3, 3), (2, 3, 3), True]),
    ("rope_table", [(2, 3), (4,), 1.5]),
]


def arguments_of(case, dtype):
    """The same numbers in any type."""
    torch.manual_seed(0)
    return [
        torch.randn(item).bfloat16().to(dtype).requires_grad_() if isinstance(item, tuple) else item
        for item in case
    ]


def result_and_gradients(function, arguments):
    result = function(*arguments)
    result = torch.stack(result) if isinstance(result, tuple) else result
    grad = torch.randn(result.shape).bfloat16().to(result.dtype)
    return result, *torch.autograd.grad(result, list(filter(torch.is_tensor, arguments)), grad)


@pytest.mark.parametrize(("name", "case"), CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_results_and_gradients(name, case, dtype, tolerance):
    ours = result_and_gradients(getattr(ops, name), arguments_of(case, dtype))
    exact = result_and_gradients(REFERENCES[name], arguments_of(case, torch.float64))
    assert all(grad.dtype == dtype for grad in ours[1:])
    torch.testing.assert_close(ours, exact, rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize(("name", "case"), dict(CASES).items())
def test_registration(name, case):
    op, arguments = getattr(ops, name), arguments_of(case, torch.float32)
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(op, arguments, {"out_dtype": torch.float16}, test_utils=checks)
    x = arguments[0].detach()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: op(x, *arguments[1:]), (x,), (x,))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *[(name, [(64, 576), (576,)]) for name in ("rms_norm", "layer_norm")],
        *[
            (name, [shape])
            for name in ("softmax", "log_softmax")
            for shape in [(512, 40), (2, 150_000)]
        ],
        *[("activate", [(30_000,), name]) for name in list(ACTIVATIONS)[1:]],
    ],
)
def test_as_accurate_as_pytorch(name, case):
    torch.manual_seed(0)
    single = [torch.randn(item) * 3 if isinstance(item, tuple) else item for item in case]
    exact = REFERENCES[name](*[item.double() if torch.is_tensor(item) else item for item in single])
    # The errors are relative, but for results near zero, which may come from a cancellation.
    size = exact.abs() + (0 if name == "softmax" else 0.1)
    ours, theirs = (
        ((function(*single) - exact) / size).square().mean().sqrt()
        for function in (getattr(st, name), REFERENCES[name])
    )
    # The second bound is for PyTorch's correctly rounded functions.
    assert ours <= max(1.1 * theirs, 2.0**-24)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
LONG = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 512,
    "short_factor": [1 + i / 50 for i in range(32)],
    "long_factor": [1.0 + i for i in range(32)],
}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize("seq_len", [100, 10_000])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0, "partial_rotary_factor": 0.5},
        {"rope_type": "dynamic", "factor": 2.0},
        YARN | LLAMA3,
        YARN,
        YARN | {"factor": None, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"attention_factor": 1.3},
        LONG,
        LONG | {"factor": 3.0},
    ],
)
def test_frequencies_are_those_of_transformers(scaling, seq_len):
    transformers = pytest.importorskip("transformers", "5")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = scaling | {"rope_theta": 50_000.0}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=4096)
    config.rope_parameters = dict(parameters)
    theirs, their_scale = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, "cpu", seq_len=seq_len)
    ours, scale = st.rope_frequencies(
        64, max_position_embeddings=4096, seq_len=seq_len, **parameters
    )
    np.testing.assert_allclose(ours, theirs, rtol=2e-6)
    assert scale == pytest.approx(their_scale, rel=1e-14)
