"""torch.ops.slantile.*"""

import pytest

torch = pytest.importorskip("torch")

import slantile.torch  # noqa: E402, F401

ops = torch.ops.slantile
BF16, F32 = torch.bfloat16, torch.float32
MASK = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
LIMITS = {"n_lengths": torch.tensor([6, 2, 3]), "k_lengths": torch.tensor([3, 5, 0])}
LENGTHS = torch.tensor([4, 1, 2], dtype=torch.int32)
GROUPS = torch.tensor([2, 0, 4])


def matmul_reference(a, b, bias=0, alpha=1.0, out_dtype=None):
    return alpha * (a @ b) + bias


def masked_reference(a, b, mask=None, lengths=None, n_lengths=None, k_lengths=None, alpha=1.0):
    def below(limits, size):
        return torch.arange(size) < (size if limits is None else limits[:, None])

    rows = below(lengths, a.shape[1]) if mask is None else mask
    depth, cols = below(k_lengths, a.shape[2]), below(n_lengths, b.shape[-1])
    return alpha * ((a * depth[..., None, :]) @ b) * rows[..., None] * cols[..., None, :]


def grouped_reference(a, b, group_sizes):
    *groups, rest = a.split([*group_sizes.tolist(), len(a) - group_sizes.sum()])
    return torch.cat([*map(torch.matmul, groups, b), rest @ b[0] * 0])


REFERENCES = {
    "matmul": matmul_reference,
    "dot": torch.dot,
    "masked_bmm": masked_reference,
    "grouped_matmul": grouped_reference,
}
CASES = [
    ("matmul", [(4, 5), (5, 6), (6,)], {"alpha": 0.5}),
    ("matmul", [(2, 4, 5), (5, 6)], {"out_dtype": F32}),
    ("matmul", [(2, 1, 4, 5), (3, 5, 6), (6,)], {}),
    ("matmul", [(5,), (3, 5, 6)], {}),
    ("matmul", [(2, 4, 5), (5,)], {}),
    ("matmul", [(5,), (5,)], {}),
    ("matmul", [(0, 5), (5, 6), (6,)], {}),
    ("dot", [(9,), (9,)], {}),
    ("masked_bmm", [(3, 4, 5), (3, 5, 6)], {"mask": MASK, "alpha": 2.0, **LIMITS}),
    ("masked_bmm", [(3, 4, 5), (3, 5, 6)], {"lengths": LENGTHS, **LIMITS}),
    ("masked_bmm", [(3, 4, 5), (5, 6)], {"lengths": LENGTHS, **LIMITS}),
    ("masked_bmm", [(3, 4, 5), (5, 6)], {"mask": MASK}),
    ("grouped_matmul", [(7, 5), (3, 5, 6)], {"group_sizes": GROUPS}),
]


def small_integers(shapes, dtypes):
    """Their products and sums are exact in every type."""
    torch.manual_seed(0)
    return [
        torch.randint(-2, 3, shape).to(dtype).requires_grad_()
        for shape, dtype in zip(shapes, dtypes, strict=False)
    ]


@pytest.mark.parametrize(("name", "shapes", "options"), CASES)
def test_opcheck(name, shapes, options):
    report = torch.library.opcheck(getattr(ops, name), small_integers(shapes, [BF16] * 3), options)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtypes", [(BF16,) * 3, (F32, torch.float16, BF16)], ids=["same", "mixed"])
@pytest.mark.parametrize(("name", "shapes", "options"), CASES)
def test_values_and_gradients(name, shapes, options, dtypes):
    ours, exact = small_integers(shapes, dtypes), small_integers(shapes, [torch.float64] * 3)
    result, expected = getattr(ops, name)(*ours, **options), REFERENCES[name](*exact, **options)
    assert torch.equal(result.double(), expected)
    weights = torch.randint(-2, 3, result.shape)
    result.backward(weights.to(result.dtype))
    expected.backward(weights.double())
    for operand, reference in zip(ours, exact, strict=True):
        assert torch.equal(operand.grad.double(), reference.grad)


@pytest.mark.parametrize("b_shape", [(3, 5, 6), (5, 6)])
def test_nan_in_padding_reaches_no_gradient(b_shape):
    padding = MASK[..., None] == 0
    a = torch.ones(3, 4, 5).masked_fill(padding, torch.nan).requires_grad_()
    b = torch.ones(b_shape, requires_grad=True)
    ops.masked_bmm(a, b, MASK).backward(torch.ones(3, 4, 6).masked_fill(padding, torch.nan))
    assert a.grad.isfinite().all()
    assert b.grad.isfinite().all()


def test_second_derivatives_of_matmul():
    def penalty_gradient(multiply):
        a, b = small_integers([(3, 4), (4, 2)], [F32, F32])
        (slope,) = torch.autograd.grad(multiply(a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), b)[0]

    assert torch.equal(penalty_gradient(ops.matmul), penalty_gradient(torch.matmul))
