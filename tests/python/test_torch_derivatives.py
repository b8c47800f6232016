"""A derivative that slantile cannot give is an error, and never zero."""

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402

import slantile as st  # noqa: E402
from slantile.torch import FlatQuantLinear  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
ops = torch.ops.slantile
X, EYE, SIZES = torch.ones(4, 4), torch.eye(2), torch.tensor([4])


def layer(format):
    return FlatQuantLinear.from_linear(torch.nn.Linear(4, 4), EYE, EYE, format=format)


INT4, MXFP4, CODES = layer("int4"), layer("mxfp4"), st.quantize(X)
FIELDS = (CODES.codes, CODES.scales)
CALLS = {
    "ops.matmul": lambda x: ops.matmul(x, X),
    "ops.matmul bias": lambda x: ops.matmul(X, X, x[0]),
    "ops.dot": lambda x: ops.dot(X[0], x[0]),
    "ops.masked_bmm": lambda x: ops.masked_bmm(x[None], X),
    "ops.grouped_matmul": lambda x: ops.grouped_matmul(X, x[None], SIZES),
    "ops.flat_quant": lambda x: ops.flat_quant(x, EYE, EYE)[1],
    "ops.quantize": lambda x: ops.quantize(x)[1],
    "ops.dequantize": lambda x: ops.dequantize(CODES.codes, x[0], "int4", 4),
    "ops.quant_matmul": lambda x: ops.quant_matmul(*FIELDS, *FIELDS, "int4", [4, 4], x[0]),
    "matmul": lambda x: st.matmul(x, X),
    "matmul out": lambda x: st.matmul(X, X, out=x * 2),
    "dot": lambda x: torch.tensor(st.dot(x[0], X[0])),
    "masked_bmm": lambda x: st.masked_bmm([x], X)[0],
    "grouped_matmul": lambda x: st.grouped_matmul(x, X[None], SIZES),
    "pack": lambda x: st.matmul(X, st.pack(x)),
    "to_nz": lambda x: st.from_nz(st.to_nz(x)),
    "flat_quant": lambda x: st.flat_quant(x, EYE, EYE).scales,
    "quantize": lambda x: st.quantize(x).scales,
    "quant_matmul": lambda x: st.quant_matmul(CODES, CODES, bias=x[0]),
    "int4 layer": INT4,
    "mxfp4 layer": MXFP4,
}


def jvp(call):
    return torch.func.jvp(call, (X,), (X,))[1]


def dual(call):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(X, X))).tangent


def nested_jvp(call):
    """Only the outer transform has a tangent for the argument."""
    return jvp(lambda outer: jvp(lambda inner: call(outer + 0).sum() * inner))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("differentiate", [jvp, dual, nested_jvp])
@pytest.mark.parametrize("name", CALLS)
def test_forward_mode_is_refused(name, differentiate, mode):
    with mode(), pytest.raises((ValueError, NotImplementedError), match="derivative"):
        differentiate(CALLS[name])


@pytest.mark.parametrize("name", ["matmul", "pack", "int4 layer", "mxfp4 layer"])
def test_an_outer_gradient_is_not_lost_inside_another(name):
    def slope(outer):
        return torch.func.grad(lambda inner: (CALLS[name](outer + 0) * inner).sum())(X).sum()

    with pytest.raises((ValueError, RuntimeError), match=r"derivative|no gradient"):
        torch.func.grad(slope)(X)


@pytest.mark.parametrize("name", ["ops.matmul", "int4 layer"])
def test_constants_pass_through_while_something_else_is_differentiated(name):
    call, expected = CALLS[name], CALLS[name](X)
    assert torch.equal(jvp(lambda x: call(X + 0) * x), expected)
    assert torch.equal(dual(lambda x: call(X + 0) * x), expected)
    assert torch.equal(torch.func.grad(lambda x: (call(X + 0) * x).sum())(X), expected)


def test_a_function_with_its_own_rule_may_call_slantile():
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: st.matmul(x, X))
        jvp = staticmethod(lambda ctx, tangent: ops.matmul(tangent, X))

    assert torch.equal(dual(Product.apply), X @ X)
