"""Rounds each block's weights on the calibration tokens, as the blocks before it have left them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from slantile import _core
from slantile._architectures import DOWN, GATE_UP, OUT, QKV
from slantile._model_settings import SCHEMES, Settings
from slantile._quant import Quantized
from slantile.models import gptq, rounding
from slantile.models.algebra import batches, importance, mean_square, product
from slantile.models.block import Affine, Block, Routing
from slantile.models.layers import QuantizedLayer
from slantile.models.planning import SitePlan
from slantile.models.transform import Transform

# An expert is rounded on at least this many tokens for each channel of its input.
_TOKENS_PER_CHANNEL = 4


def _rows(values: Quantized, rows: Tensor) -> Quantized:
    shape = (len(rows), values.shape[1])
    return Quantized(values.codes[rows], values.scales[rows], values.format, shape)


def _projection(layers: Sequence[QuantizedLayer]) -> Callable[[Quantized], Tensor]:
    """The layers' outputs side by side, from quantised tokens."""
    if not layers[0].p1.is_cpu:
        # CUDA has kernels only for 4-bit weights.
        plain = [cast(Quantized, layer.weight) for layer in layers]
        on_cpu = (Quantized(w.codes.cpu(), w.scales.cpu(), w.format, w.shape) for w in plain)
        weight = torch.cat([_core.dequantize(w) for w in on_cpu]).to(layers[0].p1)
        biases = [layer.bias for layer in layers if layer.bias is not None]
        bias = torch.cat(biases) if biases else None
        return lambda tokens: product(_core.dequantize(tokens), weight.T, bias)
    weights = [_core.pack(layer.weight) for layer in layers]
    widths = [weight.shape[0] for weight in weights]

    def project(tokens: Quantized) -> Tensor:
        result = torch.empty(tokens.shape[0], sum(widths), dtype=torch.float32)
        for weight, layer, out in zip(weights, layers, result.split(widths, 1), strict=True):
            _core.quant_matmul(tokens, weight, bias=layer.bias, out=out)
        return result

    return project


class _Site:
    """Quantises a site's tokens, and rounds its layers, or those of one expert after another."""

    def __init__(self, plan: SitePlan, layers: Sequence[tuple[str, int]], settings: Settings):
        """`layers` has the format and the number of outputs of each."""
        self._plan, self._layers, self._settings = plan, layers, settings
        self._format = SCHEMES[settings.scheme].activations
        self._options = rounding.token_options(self._format, float(plan.token_clip))
        self.rounded: list[list[QuantizedLayer]] = []

    def quantize(self, rows: Tensor) -> Quantized:
        plan = self._plan
        return _core.flat_quant(rows, plan.p1, plan.p2, format=self._format, **self._options)

    def round(self, exact: Affine, inputs: Sequence[gptq.Batch]) -> Callable[[Quantized], Tensor]:
        p1, p2, hessian = self._plan.p1, self._plan.p2, None
        if any(gptq.is_used(format, self._settings) for format, _ in self._layers):
            hessian = gptq.hessian(inputs, p1)
        # The codes approximate the original weights. Refitting those to undo earlier errors gains
        # nothing on other text, and lets one odd token erase the huge activations of attention
        # sinks.
        weight = Transform(p1.new_ones(()), p1, p2).of_weights(exact.weight)
        layers, start = [], 0
        for format, run in itertools.groupby(self._layers, lambda layer: layer[0]):
            widths = [width for _, width in run]
            together = weight[start : start + sum(widths)]
            codes = gptq.round_as(together, hessian, format, self._settings)
            for rows in torch.arange(len(together), device=p1.device).split(widths):
                bias = None if exact.bias is None else exact.bias[start + rows]
                layers.append(
                    QuantizedLayer(_rows(codes, rows), bias, p1, p2, self._format, **self._options)
                )
            start += len(together)
        self.rounded.append(layers)
        return _projection(layers)


def visitors(routing: Routing, expert: int, fewest: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens to round an expert on, and as columns, its share of each and their weights.

    An expert with fewer than `fewest` tokens also gets those that came nearest to choosing it, at
    half the weight of their last choice. Those are what it is likely to meet in other text.
    """
    is_chosen = routing.experts == expert
    margins = routing.logits[:, expert] - routing.logits.gather(1, routing.experts[:, -1:])[:, 0]
    margins[is_chosen.any(1)] = torch.inf
    count = min(len(margins), max(fewest, int(is_chosen.sum())))
    tokens = margins.topk(count).indices.sort().values
    shares = (routing.weights * is_chosen).sum(1, keepdim=True)[tokens]
    return tokens, shares, shares.maximum(routing.weights[tokens, -1:] / 2)


class HiddenStates:
    """The hidden states [tokens, hidden] of the `quantised` model and of the `exact` one.

    The exact ones serve only to report the error, so they may be those of the first tokens.
    """

    def __init__(self, exact: Tensor, quantised: Tensor, length: int) -> None:
        self.exact, self.quantised, self._length = exact, quantised, length

    def error(self) -> float:
        """The mean of the tokens' relative errors."""
        sizes = mean_square(self.quantised[: len(self.exact)] - self.exact).sqrt()
        return float((sizes * importance(self.exact)).mean())

    def _attention(self, block: Block, sites: Sequence[_Site], first_weight: Tensor) -> None:
        rows = self.quantised
        parts = batches(len(rows), self._length)
        weights = rows.new_ones(len(rows), 1)
        weights[:: self._length] = first_weight
        inputs = [(sites[QKV].quantize(block.normalised(rows[b], QKV)), weights[b]) for b in parts]
        qkv = sites[QKV].round(block.sites[QKV][0], inputs)
        heads = [(sites[OUT].quantize(block.attended(qkv(tokens))), 1.0) for tokens, _ in inputs]
        out = sites[OUT].round(block.sites[OUT][0], heads)
        for b, (tokens, _) in zip(parts, heads, strict=True):
            rows[b] = block.added(rows[b], out(tokens))

    def _mlp(self, block: Block, sites: Sequence[_Site], on_expert: Callable[[], None]) -> None:
        rows = self.quantised
        normalised = block.normalised(rows, GATE_UP)
        routing = block.route(normalised) if block.layout.router else None
        quantised = sites[GATE_UP].quantize(normalised)
        update = normalised.zero_()
        for expert, exact in enumerate(zip(block.sites[GATE_UP], block.sites[DOWN], strict=True)):
            chosen = torch.arange(len(rows), device=rows.device)
            shares = weights = rows.new_ones(len(rows), 1)
            if routing is not None:
                fewest = _TOKENS_PER_CHANNEL * rows.shape[1]
                chosen, shares, weights = visitors(routing, expert, fewest)
            parts = batches(len(chosen))
            inputs = [(_rows(quantised, chosen[b]), weights[b]) for b in parts]
            gate_up = sites[GATE_UP].round(exact[0], inputs)
            inputs = [(sites[DOWN].quantize(block.gated(gate_up(x))), w) for x, w in inputs]
            down = sites[DOWN].round(exact[1], inputs)
            for b, (tokens, _) in zip(parts, inputs, strict=True):
                update.index_add_(0, chosen[b], down(tokens).mul_(shares[b]))
            on_expert()
        self.quantised = block.added(rows, update)

    def quantize(
        self,
        block: Block,
        plans: Sequence[SitePlan],
        formats: Mapping[str, str],
        settings: Settings,
        on_share: Callable[[float], None],
    ) -> list[list[list[QuantizedLayer]]]:
        """Advances both hidden states, and returns the layers of each expert of each site.

        The sites are rounded in order, each on the inputs that the quantised ones before it give.
        `on_share` is told each finished share of the work.
        """
        for b in batches(len(self.exact), self._length):
            self.exact[b] = block(self.exact[b], block.sites)
        for site, plan in enumerate(plans):
            block.absorb(site, plan.scale)
        sites = [
            _Site(plan, [(formats[layer.name], layer.outputs) for layer in site.layers], settings)
            for plan, site in zip(plans, block.layout.sites, strict=True)
        ]
        steps = 1 + len(block.sites[DOWN])
        self._attention(block, sites, plans[QKV].first_weight)
        on_share(1 / steps)
        self._mlp(block, sites, lambda: on_share(1 / steps))
        return [site.rounded for site in sites]
