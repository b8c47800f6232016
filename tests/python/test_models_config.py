"""A config.json means what it means to transformers 5, whichever version reads it."""

import pytest
from tiny_models import build, distance, edit_json, logits, quantize, save, torch, transformers

from slantile import models
from slantile.models import architecture

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def test_mistral_with_layer_types_has_a_window_in_some_layers_only(tmp_path):
    windowed = build("mistral", sliding_window=8)
    source = save(windowed, tmp_path / "source")
    layers = {"layer_types": ["full_attention", "sliding_attention"]}
    edit_json(source / "config.json", lambda config: config.update(layers))
    if not hasattr(transformers, "MinistralConfig"):
        with pytest.raises(ValueError, match="needs a newer transformers"):
            models.load(source)
        return
    exact = logits(transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    assert distance(logits(windowed), exact) > 0.05
    assert distance(logits(models.load(source)), exact) < 1e-5
    quantized = logits(models.load(quantize(source, tmp_path / "out", samples=64)))
    assert distance(quantized, exact) < 0.75 * distance(quantized, logits(windowed))


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, YARN], ids=["plain", "yarn"])
def test_rope_parameters_are_read(scaling, tmp_path):
    original = build(rope_theta=50.0, rope_scaling=dict(scaling))
    stated = {"rope_parameters": scaling | {"rope_theta": 50.0}}

    def respell(config):
        config.pop("rope_theta", None)
        config.pop("rope_scaling", None)
        config.update(stated)

    edit_json(save(original, tmp_path) / "config.json", respell)
    assert distance(logits(build()), logits(original)) > 0.01
    assert distance(logits(models.load(tmp_path)), logits(original)) < 1e-5
    # transformers 4 reads only these two fields.
    assert architecture.with_rope_scaling(stated) == {"rope_theta": 50.0, "rope_scaling": scaling}


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}},
        {"configuration_files": ["config.4.0.0.json"]},
    ],
)
def test_a_rule_that_is_not_followed_is_refused_by_name(fields, tmp_path):
    edit_json(save(build(), tmp_path) / "config.json", lambda config: config.update(fields))
    with pytest.raises(
        ValueError, match=f"{next(iter(fields))}.* (not one for each|not supported)"
    ):
        models.load(tmp_path)
