"""Each example checks its own results; these run them as a user would."""

import importlib.util
import json
from pathlib import Path

import pytest
from support import run_python

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_mixture_of_experts():
    assert "identical to matmul" in run_python(EXAMPLES / "mixture_of_experts.py")


needs_transformers = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason="needs transformers"
)


@pytest.mark.model
@needs_transformers
def test_padded_batch():
    assert "identical to matmul" in run_python(EXAMPLES / "padded_batch.py")


@pytest.mark.model
@needs_transformers
def test_language_model_is_as_accurate_as_stock_bfloat16():
    options = ("--new-tokens", 12, "--accuracy", "--json")
    report = json.loads(run_python(EXAMPLES / "language_model.py", *options))
    assert "Paris" in report["text"]
    assert report["logit_rms_error"]["slantile"] < 1.25 * report["logit_rms_error"]["stock"]


@pytest.mark.model
@needs_transformers
def test_stable_embeddings():
    assert "slantile: 4 of 4 identical" in run_python(EXAMPLES / "stable_embeddings.py")


@pytest.mark.model
@needs_transformers
def test_rollout_scores():
    output = run_python(EXAMPLES / "rollout_scores.py")
    assert "slantile: log-probabilities differ by up to 0.0" in output.splitlines()
