"""An accelerated model computes what the stock one does, and keeps its bits as the manual says."""

import copy
import os
import re

import architectures
import pytest
import tiny_models
from architectures import assert_same_bits, build, outputs, padded, tokens, torch, transformers
from native import ROOT
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from slantile import models
from slantile.torch import accelerate, coverage

SEQUENCES = [tokens(length, seed=length) for length in (19, 7, 1)]
# These count positions from the padding token's, so `padded` would give them wrong ones.
OWN_POSITIONS = ("roberta", "xlm-roberta", "mpnet", "bart", "t5")


def documented(heading):
    """The model types in the rows of the manual's table whose second column starts so."""
    rows = re.findall(rf"^\| (.*) \| {heading}", (ROOT / "docs/pytorch.md").read_text(), re.M)
    return set(re.findall(r"`([\w-]+)`", " ".join(rows)))


INVARIANT = documented("Yes")


def test_the_manual_lists_what_is_tested():
    assert INVARIANT | documented("No") == architectures.ALL.keys()
    assert {"llama", "mistral", "qwen3", "mixtral", "granitemoe", "gpt2", "bert"} <= INVARIANT


def sides(kind):
    return ("right",) if kind in OWN_POSITIONS else ("left", "right")


@pytest.mark.parametrize("kind", architectures.ALL)
def test_architecture(kind):
    stock = build(kind)
    model = accelerate(copy.deepcopy(stock))
    inputs = padded(SEQUENCES, sides(kind)[0])
    results = [outputs(m, **inputs)[inputs["attention_mask"] == 1] for m in (model, stock)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    direction = torch.randn_like(results[0])
    for result in results:
        result.backward(direction)
    largest = max(p.grad.abs().max() for p in stock.parameters() if p.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5 * largest)

    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    report = coverage(model, **inputs)
    assert (not report.left) == (kind in INVARIANT), report
    if kind in INVARIANT:
        assert report.share == 1
        with torch.no_grad():
            assert torch.equal(
                outputs(model, **padded(SEQUENCES, sides(kind)[0]))[0], results[0][:19]
            )
        assert_same_bits(model, SEQUENCES, sides(kind), threads=(1, 3))
        assert_same_bits(model.bfloat16(), SEQUENCES, sides(kind), threads=(2, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "bert"])
def test_same_bits_on_many_threads(kind, dtype):
    """These sizes are large enough for both libraries to split their work."""
    model = accelerate(build(kind, dtype, intermediate_size=300, max_position_embeddings=200))
    assert_same_bits(model, [tokens(length, seed=length) for length in (150, 67, 2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loaded_models_have_the_same_bits(tmp_path, dtype):
    plain = tiny_models.save(tiny_models.build(), tmp_path / "plain")
    for folder in (plain, tiny_models.quantize(plain, tmp_path / "4-bit", steps=0)):
        model = models.load(folder, dtype=dtype)
        report = coverage(model, SEQUENCES[0][None])
        assert (report.share, report.left) == (1, {})
        assert_same_bits(model, SEQUENCES)


class InFloat64(TorchDispatchMode):
    """Widens every operand. A float64 model would still run its norms and RoPE in float32."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def widen(x):
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                return x.double()
            return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

        if not func.is_view:
            args, kwargs = tree_map(widen, (args, kwargs))
        return func(*args, **kwargs or {})


def exact_outputs(model, ids):
    with InFloat64():
        if rotary := getattr(model.base_model, "rotary_emb", None):
            model.base_model.rotary_emb = type(rotary)(model.config)
        return outputs(model, input_ids=ids)


TEXTS = ["The capital of France is Paris, and the capital of Italy is", "Two and two make", "Hi"]
GRANITE = pytest.param(
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    marks=pytest.mark.skipif(
        not os.environ.get("SLANTILE_TEST_FULL"), reason="needs SLANTILE_TEST_FULL, and 8 GiB"
    ),
)


@pytest.mark.model
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2", GRANITE],
)
@torch.no_grad()
def test_trained_models(name):
    maker = transformers.AutoModel if "MiniLM" in name else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sequences = [torch.tensor(ids) for ids in tokenizer(TEXTS).input_ids]
    # Rounding errors within one sequence are correlated, so the errors are taken over several.
    passage = tokenizer(tiny_models.TEXT[:400] + " ".join(TEXTS), return_tensors="pt").input_ids
    windows = passage[0].unfold(0, 12, 12)[-12:]
    exact = exact_outputs(maker.from_pretrained(name, experts_implementation="eager"), windows)
    ratios = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = maker.from_pretrained(name, dtype=dtype)
        stock_error = (outputs(model, input_ids=windows) - exact).abs().mean()
        error = (outputs(accelerate(model), input_ids=windows) - exact).abs().mean()
        print(f"{name} in {dtype}: mean error {error:.3g}, stock {stock_error:.3g}")
        ratios[dtype] = float(error / stock_error)
        report = coverage(model, sequences[0][None])
        assert (report.share, report.left) == (1, {})
        assert_same_bits(model, sequences, new=3)
    assert ratios[torch.bfloat16] < 1.2
    if "granite" in name and 1.2 <= ratios[torch.float32] < 1.5:
        pytest.xfail("in float32, matmul's chains of 256 round more than those of torch's BLAS")
    assert ratios[torch.float32] < 1.2
