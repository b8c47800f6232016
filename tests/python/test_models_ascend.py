"""Checkpoints in vllm-ascend's layout, written here from its description."""

import json

import pytest
from tiny_models import build, distance, edit_json, logits, save, torch

import slantile as st
from slantile import models
from slantile.torch import FlatQuantLinear

safetensors = pytest.importorskip("safetensors.torch")
INT4, MXFP4, INT8 = "W4A4_FLATQUANT_DYNAMIC", "W4A4_MXFP4_FLATQUANT", "W8A8_DYNAMIC"
DESCRIPTION = "quant_model_description.json"


def integers(weight, qmax):
    scale = weight.abs().amax(1, keepdim=True) / qmax
    codes = (weight / scale).round().to(torch.int8)
    return {"weight": codes, "weight_scale": scale, "weight_offset": torch.zeros_like(scale)}


def stored_layer(weight, kind, seed):
    """Tokens become left.T @ x @ right, with factors that are not symmetric."""
    if kind == INT8:
        return integers(weight, 127)
    generator = torch.Generator().manual_seed(seed)
    left, right = (
        torch.linalg.qr(torch.randn(n, n, generator=generator)).Q * torch.linspace(0.8, 1.2, n)
        for n in st.flat_factors(weight.shape[1])
    )
    folded = weight @ torch.linalg.inv(torch.kron(left.contiguous(), right.contiguous())).T
    tensors = {"left_trans": left, "right_trans": right, "clip_ratio": torch.tensor([0.9])}
    if kind == INT4:
        return tensors | integers(folded, 7)
    codes = st.quantize(folded, "mxfp4")
    return tensors | {"weight": codes.codes, "weight_scale": codes.scales}


def write(folder, kind, change=lambda _: None):
    """The first block shares its transforms, and the second does not. Returns the original."""
    original = build("qwen2", hidden_size=64, intermediate_size=96, head_dim=16)
    (save(original, folder) / "model.safetensors").unlink()
    tensors, kinds = {}, {"version": "1.0.0", "model_quant_type": kind, "metadata": {}}
    for index, (name, value) in enumerate(original.state_dict().items()):
        layer = name.removesuffix(".weight")
        if not layer.endswith("_proj") or layer.endswith("1.self_attn.o_proj"):
            tensors[name], kinds[name] = value.bfloat16(), "FLOAT"
            continue
        own = INT8 if layer.endswith("0.mlp.down_proj") else kind
        for part, tensor in stored_layer(value, own, 0 if ".0." in name else index).items():
            tensors[f"{layer}.{part}"], kinds[f"{layer}.{part}"] = tensor.contiguous(), own
    change(tensors)
    for shard in (0, 1):
        some = {name: tensors[name] for name in list(tensors)[shard::2]}
        safetensors.save_file(
            some, folder / f"quant_model_weights-0000{shard + 1}-of-00002.safetensors"
        )
    (folder / DESCRIPTION).write_text(json.dumps(kinds))
    return original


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
