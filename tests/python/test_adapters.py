"""A LoRA that was made for the original model, on the quantised one."""

import copy
import shutil

import pytest
from tiny_models import build, distance, edit_json, logits, quantize, save, torch

from slantile import models

peft = pytest.importorskip("peft")


def save_lora(original, folder, **options):
    """Returns the logits of the adapted original."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=4, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(copy.deepcopy(original), config)
    adapted.save_pretrained(folder)
    return logits(adapted)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, original = tmp_path_factory.mktemp("adapters"), build("qwen2")
    return original, quantize(save(original, folder / "source"), folder / "out", scheme="w8a8")


def test_a_lora_gives_the_adapted_logits(pair, tmp_path):
    original, folder = pair
    exact = save_lora(original, tmp_path, target_modules="all-linear")
    model = models.load(folder)
    plain = logits(model)
    error = distance(plain, logits(original))
    assert distance(plain, exact) > 10 * error
    adapted = peft.PeftModel.from_pretrained(model, tmp_path)
    assert distance(logits(adapted), exact) < 1.5 * error
    assert torch.equal(logits(copy.deepcopy(adapted)), logits(adapted))
    with adapted.disable_adapter():
        assert distance(logits(adapted), plain) < error
    with pytest.raises(AttributeError, match="cannot be merged"):
        adapted.merge_adapter()
    assert torch.equal(logits(adapted.unload()), plain)

    model = models.load(folder)
    model.load_adapter(str(tmp_path))
    assert distance(logits(model), exact) < 1.5 * error


def test_a_lora_on_the_attention_of_a_mixture(tmp_path):
    original = build("granitemoe")
    folder = quantize(save(original, tmp_path / "source"), tmp_path / "out", scheme="w8a8")
    exact = save_lora(original, tmp_path / "lora", target_modules=["q_proj", "v_proj", "o_proj"])
    adapted = peft.PeftModel.from_pretrained(models.load(folder), tmp_path / "lora")
    assert distance(logits(adapted), exact) < 0.3 * distance(logits(original), exact)


def test_what_would_miss_the_scales_is_refused(pair, tmp_path):
    original, folder = pair
    options = {"target_modules": ["v_proj"], "modules_to_save": ["input_layernorm"]}
    save_lora(original, tmp_path / "norms", **options)
    with pytest.raises(ValueError, match="no adapter with modules_to_save"):
        logits(peft.PeftModel.from_pretrained(models.load(folder), tmp_path / "norms"))

    without = shutil.copytree(folder, tmp_path / "without")
    edit_json(without / "slantile.json", lambda manifest: manifest.pop("channel_scales"))
    with pytest.raises(ValueError, match="not supported"):
        peft.PeftModel.from_pretrained(models.load(without), tmp_path / "norms")
