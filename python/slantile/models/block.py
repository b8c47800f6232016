"""One decoder block in float32, as a function of its four sites, which calibration replaces."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from slantile.models.algebra import product
from slantile.models.architecture import DOWN, GATE_UP, OUT, QKV, SITES, block_prefix
from slantile.models.reader import Reader

# A Site takes rows of tokens, and returns the outputs of a site's layers side by side.
Site = Callable[[Tensor], Tensor]
_NORMS = {QKV: "input_layernorm.weight", GATE_UP: "post_attention_layernorm.weight"}


@dataclasses.dataclass
class Affine:
    """A site's linear layers, with their weights stacked. `widths` are their output sizes."""

    weight: Tensor
    bias: Tensor | None
    widths: list[int]

    def __call__(self, rows: Tensor) -> Tensor:
        return product(rows, self.weight.T, self.bias)

    def scale_last_layer(self, scale: Tensor) -> None:
        self.weight[-len(scale) :] *= scale[:, None]
        if self.bias is not None:
            self.bias[-len(scale) :] *= scale


class _Given(nn.Module):
    """Stands in for a projection whose result is known."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result


class Block:
    """A decoder block that takes tokens as rows, in sequences of `length`.

    `sites` are its exact linear layers, and `vectors` are its norms' weights, by name.
    """

    def __init__(self, model: Any, source: Reader, index: int, length: int, like: Tensor) -> None:
        layer = model.model.layers[index]
        self.prefix = block_prefix(index)
        self.length = length
        self._epsilon = model.config.rms_norm_eps
        self._activation = layer.mlp.act_fn
        self._rotation = model.model.rotary_emb(
            like, torch.arange(length, device=like.device)[None]
        )

        found = {
            name: source.parameter(self.prefix + name, parameter.shape).to(like)
            for name, parameter in layer.named_parameters()
        }
        self.sites = []
        for names in SITES:
            weights = [found.pop(f"{name}.weight") for name in names]
            biases = [found.pop(f"{name}.bias") for name in names if f"{name}.bias" in found]
            bias = torch.cat(biases) if biases else None
            self.sites.append(Affine(torch.cat(weights), bias, [len(w) for w in weights]))
        self.vectors: dict[str, Tensor] = found

        # The attention is transformers' own, so each architecture keeps its norms and its RoPE.
        self._attention = copy.deepcopy(layer.self_attn, {id(model.config): model.config})
        self._attention.o_proj = nn.Identity()
        inner = {name.removeprefix("self_attn."): value for name, value in found.items()}
        self._attention.load_state_dict(inner, strict=False, assign=True)
        self._attention.requires_grad_(False)

    def normalised(self, rows: Tensor, site: int) -> Tensor:
        return functional.rms_norm(rows, rows.shape[1:], self.vectors[_NORMS[site]], self._epsilon)

    def attended(self, rows: Tensor, qkv: Site) -> Tensor:
        """The attention's output, which is the input of o_proj."""
        projected = qkv(self.normalised(rows, QKV)).unflatten(0, (-1, self.length))
        attention = self._attention
        attention.q_proj, attention.k_proj, attention.v_proj = map(
            _Given, projected.split(self.sites[QKV].widths, -1)
        )
        heads: Tensor = attention(
            hidden_states=projected, position_embeddings=self._rotation, attention_mask=None
        )[0]
        return heads.flatten(0, 1)

    def gated(self, rows: Tensor, gate_up: Site) -> Tensor:
        """The gated activation, which is the input of down_proj."""
        gate, up = gate_up(self.normalised(rows, GATE_UP)).chunk(2, 1)
        result: Tensor = self._activation(gate) * up
        return result

    def after_attention(self, rows: Tensor, sites: Sequence[Site]) -> Tensor:
        return rows + sites[OUT](self.attended(rows, sites[QKV]))

    def after_mlp(self, rows: Tensor, sites: Sequence[Site]) -> Tensor:
        return rows + sites[DOWN](self.gated(rows, sites[GATE_UP]))

    def __call__(self, rows: Tensor, sites: Sequence[Site]) -> Tensor:
        return self.after_mlp(self.after_attention(rows, sites), sites)

    def scale_sources(self, site: int) -> Tensor:
        """For each input channel of a site, its channel in the preceding norm or layer."""
        weight = self.sites[site].weight
        if site != OUT:
            return torch.arange(weight.shape[1], device=weight.device)
        values = torch.arange(self.sites[QKV].widths[-1], device=weight.device)
        heads = values.view(-1, self._attention.head_dim)
        return heads.repeat_interleave(self._attention.num_key_value_groups, 0).flatten()

    def absorb(self, site: int, scale: Tensor) -> None:
        """Folds a site's channel scale into the preceding norm or layer; its weights undo it."""
        self.sites[site].weight /= scale
        if site in _NORMS:
            self.vectors[_NORMS[site]] = self.vectors[_NORMS[site]] * scale
            return
        before = self.sites[site - 1]
        sources = scale.new_empty(before.widths[-1])
        sources[self.scale_sources(site)] = scale
        before.scale_last_layer(sources)
