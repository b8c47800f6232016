"""One decoder block in float32, as a function of its four sites, which calibration replaces."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from slantile._architectures import ATTENTION, DOWN, GATE_UP, OUT, QKV, Site
from slantile.models.algebra import product
from slantile.models.reader import Reader
from slantile.torch import rowwise_ops
from slantile.torch.hf import attention as hf_attention

# A Projection takes rows of tokens, and returns the outputs of a site's layers side by side.
Projection = Callable[[Tensor], Tensor]
# For each site, the projection of each expert. A site without experts has one.
Sites = Sequence[Sequence[Projection]]


@dataclasses.dataclass
class Affine:
    """A site's linear layers, with their weights stacked."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, rows: Tensor) -> Tensor:
        return product(rows, self.weight.T, self.bias)

    def scale_last_outputs(self, scale: Tensor) -> None:
        self.weight[-len(scale) :] *= scale[:, None]
        if self.bias is not None:
            self.bias[-len(scale) :] *= scale


class Routing(NamedTuple):
    """The router's `logits` [tokens, experts], and the `experts` and `weights` [tokens, chosen]."""

    logits: Tensor
    experts: Tensor
    weights: Tensor


class _Given(nn.Module):
    """Stands in for a projection whose result is known."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result


def _read_site(source: Reader, site: Site, like: Tensor) -> list[Affine]:
    weights = [source.parameter(layer.weight, layer.shape, copy=False) for layer in site.layers]
    biases = [source.parameter(f"{n.name}.bias", [n.outputs]) for n in site.layers if n.bias]
    stacked = torch.cat(weights, -2).to(like)
    if stacked.ndim == 3:
        return [Affine(weight, None) for weight in stacked]
    return [Affine(stacked, torch.cat(biases).to(like) if biases else None)]


class Block:
    """A decoder block that takes tokens as rows, in sequences of `length`.

    `sites` are its exact linear layers. `floats` are the parameters that are not quantised, by
    name: the norms' weights and the router's.
    """

    def __init__(self, model: Any, source: Reader, index: int, length: int, like: Tensor) -> None:
        self._model = source.description
        self.layout = self._model.blocks[index]
        self.length = length
        self._activation = ACT2FN[self._model.activation]
        self._rotation = model.model.rotary_emb(
            like, torch.arange(length, device=like.device)[None]
        )
        self.sites = [_read_site(source, site, like) for site in self.layout.sites]

        shapes: dict[str, tuple[int, ...]] = {
            f"{site.norm}.weight": (site.inputs,) for site in self.layout.sites if site.norm
        }
        shapes |= {f"{norm}.weight": (self._model.head_dim,) for norm in self.layout.head_norms}
        if router := self.layout.router:
            shapes[router.layer.weight] = router.layer.shape
        self.floats = {n: source.parameter(n, s).to(like) for n, s in shapes.items()}

        # The attention is transformers' own, so each architecture keeps its norms and its RoPE.
        name = self.layout.prefix + ATTENTION
        self._attention = copy.deepcopy(model.get_submodule(name))
        self._attention.o_proj = nn.Identity()
        inner = {key.removeprefix(f"{name}."): value for key, value in self.floats.items()}
        self._attention.load_state_dict(inner, strict=False, assign=True)
        hf_attention.take_over([self._attention.requires_grad_(False)])

    def widths(self, site: int) -> list[int]:
        """The number of outputs of each of a site's layers."""
        return [layer.outputs for layer in self.layout.sites[site].layers]

    def normalised(self, rows: Tensor, site: int) -> Tensor:
        weight = self.floats[f"{self.layout.sites[site].norm}.weight"]
        if not rows.is_cpu:
            return functional.rms_norm(rows, rows.shape[1:], weight, self._model.eps)
        result: Tensor = rowwise_ops.rms_norm(rows, weight, self._model.eps)
        return result

    def attended(self, qkv: Tensor) -> Tensor:
        """The attention's output, which is the input of o_proj."""
        projected = qkv.unflatten(0, (-1, self.length))
        attention = self._attention
        attention.q_proj, attention.k_proj, attention.v_proj = map(
            _Given, projected.split(self.widths(QKV), -1)
        )
        heads: Tensor = attention(
            hidden_states=projected, position_embeddings=self._rotation, attention_mask=None
        )[0]
        return heads.flatten(0, 1)

    def gated(self, gate_up: Tensor) -> Tensor:
        """The gated activation, which is the input of down_proj."""
        gate, up = gate_up.chunk(2, 1)
        result: Tensor = self._activation(gate) * up
        return result

    def route(self, normalised: Tensor) -> Routing:
        router = self.layout.router
        assert router is not None
        logits = product(normalised, self.floats[router.layer.weight].T)
        largest, experts = logits.topk(router.chosen)
        if router.softmax_first and not router.renormalises:
            return Routing(logits, experts, logits.softmax(1).gather(1, experts))
        return Routing(logits, experts, largest.softmax(1))

    def added(self, rows: Tensor, update: Tensor) -> Tensor:
        return rows.add(update, alpha=self._model.residual_multiplier)

    def after_attention(self, rows: Tensor, sites: Sites) -> Tensor:
        heads = self.attended(sites[QKV][0](self.normalised(rows, QKV)))
        return self.added(rows, sites[OUT][0](heads))

    def after_mlp(self, rows: Tensor, sites: Sites) -> Tensor:
        inputs = self.normalised(rows, GATE_UP)
        if self.layout.router is None:
            return self.added(rows, sites[DOWN][0](self.gated(sites[GATE_UP][0](inputs))))
        routing, update = self.route(inputs), torch.zeros_like(rows)
        for expert in routing.experts.unique().tolist():
            tokens, ranks = (routing.experts == expert).nonzero(as_tuple=True)
            outputs = sites[DOWN][expert](self.gated(sites[GATE_UP][expert](inputs[tokens])))
            update.index_add_(0, tokens, outputs * routing.weights[tokens, ranks, None])
        return self.added(rows, update)

    def __call__(self, rows: Tensor, sites: Sites) -> Tensor:
        return self.after_mlp(self.after_attention(rows, sites), sites)

    def scale_sources(self, site: int) -> Tensor:
        """For each input channel of a site, its channel in the preceding norm or layer."""
        weight, model = self.sites[site][0].weight, self._model
        if site != OUT:
            return torch.arange(weight.shape[1], device=weight.device)
        heads = torch.arange(self.widths(QKV)[-1], device=weight.device).view(-1, model.head_dim)
        return heads.repeat_interleave(model.heads // model.key_heads, 0).flatten()

    def absorb(self, site: int, scale: Tensor) -> None:
        """Folds a site's channel scale into the preceding norm or layer; its weights undo it.

        The experts' down projections have inputs of their own, so each may have a row of `scale`.
        """
        scales = scale.expand(len(self.sites[site]), -1)
        for layers, row in zip(self.sites[site], scales, strict=True):
            layers.weight /= row
        if norm := self.layout.sites[site].norm:
            self.floats[f"{norm}.weight"] *= scale
            if site == GATE_UP and (router := self.layout.router):
                self.floats[router.layer.weight] /= scale
            return
        channels = self.scale_sources(site)
        for before, row in zip(self.sites[site - 1], scales, strict=True):
            sources = row.new_empty(int(channels.max()) + 1)
            sources[channels] = row
            before.scale_last_outputs(sources)
