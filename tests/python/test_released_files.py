"""What a released version saved opens whole, and gives the results that it gave then."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import assert_same_bits

import slantile as st
from slantile import llm

FOLDER = Path(__file__).parent / "fixtures" / "0.2.0"
RESULTS = load_file(FOLDER / "results.safetensors")
X = RESULTS["x"]


def results_of(kind):
    return {key.partition("/")[2]: RESULTS[key] for key in RESULTS if key.startswith(f"{kind}/")}


@pytest.mark.parametrize("name", results_of("weights"))
def test_pickled_weights(name):
    weights = pickle.loads((FOLDER / "weights.pickle").read_bytes())[name]
    if name == "int8":
        result = st.dequantize(weights)
    elif isinstance(weights, st.Quantized | st.PackedQuantized):
        result = st.quant_matmul(st.quantize(X, weights.format), weights, out_dtype="float32")
    else:
        assert name.endswith(f" {weights.dtype}")
        a = X if weights.dtype == "float32" else RESULTS["integers"].astype(weights.dtype)
        result = st.matmul(a, weights, out_dtype="float32")
    assert_same_bits(result, RESULTS[f"weights/{name}"])


@pytest.mark.parametrize("name", results_of("layers"))
def test_pickled_layers(name):
    torch = pytest.importorskip("torch")
    layer = torch.load(FOLDER / "layers.pt", weights_only=False)["layers"][name]
    assert_same_bits(layer(torch.tensor(X)).detach().numpy(), RESULTS[f"layers/{name}"])


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4"])
def test_state_dicts(format):
    torch = pytest.importorskip("torch")
    from slantile.torch import FlatQuantLinear

    linear = torch.nn.Linear(40, 19)
    layer = FlatQuantLinear.from_linear(linear, torch.eye(5), torch.eye(8), format=format)
    layer.load_state_dict(torch.load(FOLDER / "layers.pt", weights_only=False)["states"][format])
    assert_same_bits(layer(torch.tensor(X)).numpy(), RESULTS[f"layers/{format}"])


@pytest.mark.parametrize("scheme", ["w4a8", "w4a4", "mxfp4"])
def test_checkpoints(scheme):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from slantile import models

    model, expected = models.load(FOLDER / scheme), results_of(scheme)
    logits = model(torch.tensor(expected.pop("tokens"))).logits
    np.testing.assert_allclose(logits.numpy(), expected.pop("logits"), rtol=0, atol=2e-5)
    assert len(expected) == 14
    for name, result in expected.items():
        layer = model.get_submodule(name)
        assert_same_bits(layer(torch.tensor(X[:, : layer.in_features])).numpy(), result)
    assert models.load_tokenizer(FOLDER / scheme)("Hi").input_ids == [39, 72]


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_checkpoints_of_version_2(name):
    folder = FOLDER.with_name("0.3.0")
    results, model = load_file(folder / "results.safetensors"), llm.load(folder / name, "float32")
    (logits,) = model.forward([(model.new_cache(), results["tokens"][0])], all_logits=True)
    assert_same_bits(logits, results[name][0])

    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from slantile import models

    logits = models.load(folder / name)(torch.tensor(results["tokens"])).logits
    assert_same_bits(logits.numpy(), results[name])


def test_a_quantised_model_loads_without_the_slow_imports():
    folder = FOLDER.with_name("0.3.0") / "experts"
    code = f"import sys; from slantile import llm; llm.load({str(folder)!r}); print(*sys.modules)"
    found = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ml_dtypes", "torch", "huggingface_hub"} & set(found)
