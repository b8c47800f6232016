"""`torch.ops.slantile.attention`. The tests of `slantile.attention` check its values."""

import pytest

torch = pytest.importorskip("torch")

import slantile as st  # noqa: E402
import slantile.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
attention = torch.ops.slantile.attention


def operands(queries, keys, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = ((2, 4, queries, 6), (2, 2, keys, 6), (2, 2, keys, 5))
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def reference(q, k, v, mask=None, causal=False, window=None, scale=6**-0.5, softcap=None):
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = q.double() @ k.mT * scale
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    behind = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2] - torch.arange(k.shape[2])
    visible = ((behind >= 0) | (not causal)) & (behind < (window or 10**9))
    if mask is not None:
        visible = visible & (mask[:, None, None] if mask.ndim == 2 else mask).bool()
    weights = scores.exp() * visible
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ v


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (1, 9), (140, 150), (270, 7)])
@pytest.mark.parametrize("mask_axes", [0, 2, 4])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "softcap": 0.8}, {"causal": True, "window": 3, "scale": 0.3}]
)
def test_gradients(queries, keys, mask_axes, options):
    inputs = operands(queries, keys)
    shape = {2: (2, keys), 4: (1, 4, queries, keys)}.get(mask_axes)
    options = options | {"mask": shape and torch.randint(2, shape)}
    result, exact = attention(*inputs, **options), reference(*inputs, **options)
    assert torch.equal(result, st.attention(*(x.detach() for x in inputs), **options))
    direction = torch.randn_like(result)
    gradients = [torch.autograd.grad(x, inputs, direction.to(x.dtype)) for x in (result, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_hidden_keys_reach_no_gradient():
    q, k, v = operands(3, 4)
    k.data[:, :, 1] = v.data[:, :, 1] = torch.nan
    attention(q, k, v, torch.tensor([[1, 0, 1, 1]] * 2)).sum().backward()
    assert all(x.grad.isfinite().all() for x in (q, k, v))
    assert not k.grad[:, :, 1].any()


def test_second_derivatives():
    inputs, results = operands(4, 6), []
    for function in (attention, reference):
        loss = function(*inputs, causal=True, softcap=2.0).square().sum()
        (grad,) = torch.autograd.grad(loss, inputs[0], create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), inputs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_registration():
    options = {"mask": torch.ones(2, 6), "causal": True, "window": 3, "out_dtype": torch.float32}
    torch.library.opcheck(attention, tuple(operands(4, 6, torch.bfloat16)), options)


def test_forward_mode_is_refused():
    q, k, v = (x.detach() for x in operands(2, 2))
    with pytest.raises(NotImplementedError, match="derivative"):
        torch.func.jvp(lambda k: attention(q, k, v), (k,), (k,))
