"""A config.json gives transformers' logits, in the decoder and in PyTorch, or a named refusal."""

import json
import os
import random

import pytest
from tiny_models import (
    STOCK,
    build,
    decoded,
    distance,
    edit_json,
    logits,
    quantize,
    save,
    torch,
    transformers,
)

from slantile import llm, models
from slantile._architectures import ARCHITECTURES

ABSENT = ...  # Unlike a new object, it gives a test the same name in every process.
SHORT = {"original_max_position_embeddings": 8}
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
MIXED = {"layer_types": ["full_attention", "sliding_attention"]}
OLD = {"rope_parameters": ABSENT}
# What cannot be found by changing one saved value: other spellings, and fields that act together.
CHANGES = [
    OLD | {"rope_theta": 50.0},
    OLD | {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}},
    OLD | {"rope_scaling": None},
    {"rope_theta": 50.0},
    {"rope_scaling": YARN | SHORT},
    {"rope_parameters": YARN | {"rope_theta": 50.0}},
    {"rope_parameters": YARN | {"original_max_position_embeddings": 64}} | SHORT,
    {"rope_parameters": YARN | SHORT | {"factor": None}},
    {"rope_parameters": YARN | SHORT | {"attention_factor": 1.5, "truncate": False}},
    {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4}},
    {"rope_parameters": LLAMA3},
    {"rope_parameters": LLAMA3 | SHORT | {"unknown": 1}},
    {"partial_rotary_factor": 0.5},
    SLIDING,
    SLIDING | MIXED,
    SLIDING | {"layer_types": ABSENT, "max_window_layers": 1},
    SLIDING | {"layer_types": None, "max_window_layers": 0},
    {"sliding_window": 5, "layer_types": ABSENT, "max_window_layers": 0},
    {"attention_chunk_size": 4},
    {"torch_dtype": "float16", "dtype": ABSENT},
    {"return_dict": False, "use_cache": False, "output_hidden_states": True},
    {"auto_map": {"AutoModelForCausalLM": "absent.Model"}},
    {"norm_topk_prob": True, "attention_multiplier": 0.5, "logits_scaling": 2},
    *({"hidden_act": name} for name in ("gelu", "gelu_new", "gelu_fast", "relu", "swish")),
]
# Each is refused, at least by the decoder, with the name of its first field.
REFUSED = [
    {"hidden_act": "relu2"},
    {"is_causal": False},
    {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}},
    {"configuration_files": ["config.4.0.0.json"]},
    {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}},
    {"rope_parameters": {"rope_type": "yarn", "factor": "four"}},
    {"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": "fast"}},
    {"rope_parameters": {"rope_type": "proportional"}},
    {"rope_parameters": {"rope_type": "llama3"}},
    {"rope_theta": "large", "rope_parameters": ABSENT},
    {"partial_rotary_factor": 0.5, "rope_parameters": YARN},
    {"sliding_window": -1},
    {"rms_norm_eps": -1.0},
]
SAMPLE = 22


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 + 1, value - 1 if isinstance(value, int) else value + 0.25]
    return []


def rewrite(folder, fields):
    kept = {key: value for key, value in fields.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(kept))


def stock_logits(folder):
    """None if transformers cannot run the folder, or would make up or drop some weights."""
    try:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, notes = load(folder, **STOCK, output_loading_info=True)
        model.config.return_dict = True
        return None if any(notes.values()) else logits(model)
    except Exception:
        return None


def our_logits(folder):
    yield lambda: decoded(llm.load(folder, "float32"))
    yield lambda: logits(models.load(folder))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_field_means_what_it_means_to_transformers(kind, tmp_path):
    """Every field that transformers saves is changed, nulled and left out."""
    saved = json.loads((save(build(kind), tmp_path) / "config.json").read_text())
    changes = CHANGES + [
        {key: other}
        for key, value in saved.items()
        for other in (ABSENT, None, *other_values(value))
        # With the default of a size, transformers would build a large model.
        if key != "model_type" and not (other is ABSENT and key.endswith("_size"))
    ]
    if not os.environ.get("SLANTILE_TEST_FULL"):
        changes = random.Random(kind).sample(changes, SAMPLE)
    compared = 0
    for change in changes:
        rewrite(tmp_path, saved | change)
        exact = stock_logits(tmp_path)
        for ours in our_logits(tmp_path):
            try:
                result = ours()
            except ValueError as error:
                is_null = [f"{key} is None" in str(error) for key in change] == [True]
                assert exact is None or is_null, f"{change}: {error}"
            else:
                assert exact is None or distance(result, exact) < 1e-5, change
        compared += exact is not None
    assert compared > len(changes) / 3


@pytest.mark.parametrize("change", REFUSED, ids=str)
def test_a_field_that_is_not_followed_is_refused_by_name(change, tmp_path):
    saved = json.loads((save(build("mistral"), tmp_path) / "config.json").read_text())
    rewrite(tmp_path, saved | change)
    with pytest.raises(ValueError, match=rf"config\.json.*{next(iter(change))}"):
        llm.load(tmp_path)


def test_mistral_with_layer_types_has_a_window_in_some_layers_only(tmp_path):
    windowed = build("mistral", sliding_window=8)
    source = save(windowed, tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(MIXED))
    exact = stock_logits(source)
    assert distance(logits(windowed), exact) > 0.05
    assert all(distance(ours(), exact) < 1e-5 for ours in our_logits(source))
    for ours in our_logits(quantize(source, tmp_path / "out", samples=64)):
        assert distance(ours(), exact) < 0.75 * distance(ours(), logits(windowed))


def test_settings_that_only_shape_outputs_have_no_effect(tmp_path):
    plain, shaped = (save(build(), tmp_path / name) for name in ("plain", "shaped"))
    for name in ("config.json", "generation_config.json"):
        edit_json(shaped / name, lambda fields: fields.update(return_dict=False, use_cache=False))
    first, second = (models.load(quantize(f, f.with_suffix(".q"))) for f in (plain, shaped))
    assert torch.equal(logits(first), logits(second))
    lengths = []
    second.model.embed_tokens.register_forward_pre_hook(lambda _, a: lengths.append(a[0].shape[1]))
    second.generate(torch.tensor([[1, 2, 3, 4]]), min_new_tokens=3, max_new_tokens=3)
    assert lengths == [4, 1, 1]


def test_calibration_uses_the_context_that_scaling_gives(tmp_path):
    rope = YARN | {"rope_theta": 1e4}
    source = save(build(max_position_embeddings=64, rope_parameters=rope), tmp_path / "source")
    settings = models.Settings(samples=1, length=100)
    assert models.quantize(source, tmp_path / "out", settings)["tokens"] == 100
