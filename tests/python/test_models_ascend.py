"""Checkpoints in vllm-ascend's layout, written here from its description."""

import pytest
from tiny_checkpoints import DESCRIPTION, INT4, MXFP4
from tiny_checkpoints import write_ascend as write
from tiny_models import decoded, distance, edit_json, logits, torch

from slantile import llm, models
from slantile.torch import FlatQuantLinear


@pytest.mark.parametrize(("kind", "format", "clip"), [(INT4, "int4", 0.9), (MXFP4, "mxfp4", 1)])
def test_a_mixed_checkpoint_loads(kind, format, clip, tmp_path):
    original = write(tmp_path, kind)
    model = models.load(tmp_path)
    quantized = [module for module in model.modules() if isinstance(module, FlatQuantLinear)]
    assert len(quantized) == 12
    assert (quantized[0].format, quantized[0].clip_ratio) == (format, pytest.approx(clip))
    first, second = (layer.self_attn for layer in model.model.layers)
    assert first.q_proj.p1 is first.v_proj.p1
    assert not torch.equal(second.q_proj.p1, second.v_proj.p1)
    assert distance(logits(model), logits(original)) < 0.25
    assert distance(logits(models.load(tmp_path, simulate=True)), logits(model)) < 0.02
    weights = (m.model.layers[0].mlp.down_proj.weight.float() for m in (model, original))
    assert distance(*weights) < 0.01


def test_what_the_exporter_may_add_or_leave_out_changes_nothing(tmp_path):
    """Types for a layer's other tensors, zero biases of norms, and a right factor of identity."""
    name = "model.layers.0.self_attn.o_proj.right_trans"

    def vary(tensors):
        del tensors[name]
        tensors["model.norm.bias"] = torch.zeros(64)

    write(tmp_path / "plain", INT4, lambda tensors: tensors.update({name: torch.eye(8)}))
    write(tmp_path / "varied", INT4, vary)
    kinds = {"model.layers.0.self_attn.q_proj.left_trans": "FLOAT_FLATQUANT"}
    edit_json(tmp_path / "varied" / DESCRIPTION, lambda d: d.update(kinds))
    expected = logits(models.load(tmp_path / "plain"))
    assert torch.equal(logits(models.load(tmp_path / "varied")), expected)
    assert torch.equal(decoded(llm.load(tmp_path / "varied", "float32")), expected)


def test_a_norms_bias_is_never_ignored(tmp_path):
    write(tmp_path, INT4, lambda tensors: tensors.update({"model.norm.bias": torch.ones(64)}))
    with pytest.raises(ValueError, match=r"model\.norm\.bias is not zero"):
        llm.load(tmp_path)


def test_the_zero_point_of_8_bit_weights_is_refused_too(tmp_path):
    offset = torch.ones(64, 1, dtype=torch.int8)
    write(
        tmp_path, MXFP4, lambda t: t.update({"model.layers.0.mlp.down_proj.weight_offset": offset})
    )
    with pytest.raises(ValueError, match=r"down_proj\.weight_offset is not zero"):
        models.load(tmp_path)


def test_another_type_is_refused_by_name(tmp_path):
    write(tmp_path, INT4)
    edit_json(tmp_path / DESCRIPTION, lambda d: d.update({"lm_head.weight": "W4A8_DYNAMIC"}))
    with pytest.raises(ValueError, match=r"lm_head\.weight is of type W4A8_DYNAMIC"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("weight", torch.full((96, 64), 9, dtype=torch.int8), "codes outside -8 to 7"),
        ("weight", torch.zeros((96, 32), dtype=torch.int8), r"calls for \[96, 64\]"),
        ("weight_offset", torch.eye(96, 1), r"up_proj\.weight_offset is not zero"),
        ("left_trans", torch.eye(4), "sizes multiply to 64"),
        ("clip_ratio", torch.tensor([torch.nan]), "up_proj: clip_ratio"),
    ],
)
def test_a_wrong_tensor_is_refused(part, value, message, tmp_path):
    write(tmp_path, INT4, lambda t: t.update({f"model.layers.0.mlp.up_proj.{part}": value}))
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path)
