import copy
import pickle

import pytest

import slantile as st

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from slantile.torch import accelerate, layers  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:FutureWarning")


@pytest.fixture
def stock():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(600, 24), nn.ReLU(), nn.Linear(24, 8, bias=False))


@pytest.fixture
def model(stock):
    return accelerate(copy.deepcopy(stock))


@pytest.fixture
def x():
    return torch.randn(2, 5, 600, generator=torch.Generator().manual_seed(1))


def by_hand(model, x):
    """What `model` gives, bit for bit, if and only if it goes through slantile."""
    with torch.no_grad():
        hidden = st.matmul(x, model[0].weight.T, bias=model[0].bias)
        return st.matmul(hidden.relu(), model[2].weight.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_layers_run_through_slantile(model, x, dtype, mode):
    model, x = model.to(dtype), x.to(dtype)
    with mode():
        assert torch.equal(model(x), by_hand(model, x))
        assert torch.equal(model(x[1, 2]), model(x)[1, 2])


def test_converts_in_place_and_copies_nothing(stock):
    before = {name: tensor.data_ptr() for name, tensor in stock.state_dict().items()}
    assert accelerate(accelerate(stock)) is stock
    assert isinstance(stock[0], nn.Linear)
    assert {name: tensor.data_ptr() for name, tensor in stock.state_dict().items()} == before


@pytest.mark.parametrize(
    "update",
    [
        lambda model, new: model.load_state_dict(new),
        lambda model, new: model.load_state_dict(new, assign=True),
        lambda model, new: model[0].weight.data.copy_(new["0.weight"]),
        lambda model, new: setattr(model[2], "weight", nn.Parameter(new["2.weight"])),
    ],
)
@torch.no_grad()
def test_new_weights_take_effect(model, x, update):
    before = model(x)
    update(model, {name: torch.randn_like(old) for name, old in model.state_dict().items()})
    assert not torch.equal(model(x), before)
    assert torch.equal(model(x), by_hand(model, x))


def test_copies_are_accelerated_and_independent(model, x):
    expected = by_hand(model, x)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model[0].weight.data.zero_()
    for duplicate in copies:
        assert torch.equal(duplicate(x), expected)


def assert_same_gradients(model, stock, **tolerances):
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, **tolerances)


def test_backward(model, stock, x):
    for network in (model, stock):
        network(x).square().sum().backward()
    assert_same_gradients(model, stock)


def test_autocast(model, stock, x):
    for network in (stock, model):
        with torch.autocast("cpu", torch.bfloat16):
            result = network(x)
        result.sum().backward()
    assert_same_gradients(model, stock, rtol=0.02, atol=0.02)
    assert torch.equal(result, by_hand(model.bfloat16(), x.bfloat16()))


@torch.no_grad()
def test_autocast_in_inference(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        result = model(x)
    assert torch.equal(result, by_hand(model.bfloat16(), x.bfloat16()))


@torch.no_grad()
def test_pruned_parameters(model, x):
    prune.l1_unstructured(model[0], "bias", 0.5)
    prune.l1_unstructured(model[2], "weight", 0.5)
    assert torch.equal(model(x), by_hand(model, x))


def test_compile(model, stock, x):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.no_grad():
        assert torch.equal(compiled(x), by_hand(model, x))
    for network in (compiled, stock):
        network(x).square().sum().backward()
    assert_same_gradients(model, stock)


def test_export(model, x):
    program = torch.export.export(model, (x,))
    assert "slantile.matmul" in str(program.graph)
    assert torch.equal(program.module()(x), by_hand(model, x))


def flops(network, x):
    with FlopCounterMode(display=False) as counter:
        network(x)
    return torch.tensor(counter.get_total_flops())


def forward_derivative(network, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(network(forward_ad.make_dual(x, x))).tangent


@pytest.mark.parametrize(
    "use",
    [
        lambda network, x: network.double()(x.double()),
        lambda network, x: torch.tensor(network.to("meta")(x.to("meta")).shape),
        lambda network, x: network[0](x[0].to_sparse()),
        lambda network, x: torch.vmap(network)(x),
        lambda network, x: torch.func.grad(lambda x: network(x).sum())(x),
        lambda network, x: torch.fx.symbolic_trace(network)(x),
        flops,
        forward_derivative,
    ],
    ids=["f64", "meta", "sparse", "vmap", "grad", "fx", "flops", "forward_ad"],
)
@torch.no_grad()
def test_what_slantile_cannot_run_goes_to_torch(model, stock, x, use):
    assert torch.equal(use(model, x), use(stock, x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_gpu_is_left_to_torch_unless_asked(stock, x, mode, monkeypatch):
    """The tensors only claim to be on a GPU, so both libraries can multiply them."""
    theirs, ours = stock(x), by_hand(stock, x)
    assert not torch.equal(theirs, ours)
    monkeypatch.setattr(layers, "_HAS_CUDA", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    with mode():
        assert torch.equal(accelerate(stock)(x), theirs)
        assert torch.equal(accelerate(stock, cuda=True)(x), ours)
    monkeypatch.setattr(layers, "_HAS_CUDA", False)
    with pytest.raises(ValueError, match="built without CUDA"):
        accelerate(stock, cuda=True)


def test_subclasses_are_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(accelerate(Doubled(2, 2))) is Doubled


def test_gpt2_with_tied_weights():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)
    stock = transformers.GPT2LMHeadModel(config).eval()
    model = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(stock))))
    assert type(model.transformer.h[0].attn.c_attn).__module__ == "slantile.torch.conv1d"
    assert model.lm_head.weight is model.transformer.wte.weight

    tokens = torch.randint(50, (2, 7))
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, stock(tokens).logits)
    for network in (model, stock):
        network(tokens, labels=tokens).loss.backward()
    assert_same_gradients(model, stock)
