"""Runs the calibration tokens through the exact and the quantised model, one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from slantile import _core
from slantile._model_settings import Scheme
from slantile.models import gptq
from slantile.models.algebra import importance, mean_square, product
from slantile.models.architecture import DOWN, GATE_UP, OUT, QKV
from slantile.models.block import Block, Site
from slantile.models.layers import QuantizedLayer
from slantile.models.learning import Recipe
from slantile.torch import FlatQuantLinear

_TOKENS_PER_BATCH = 1024
# The Hessian's damping, relative to its mean diagonal, is the first of these plus the second times
# columns / tokens. Neighbouring tokens are alike, so GPTQ overfits sooner than their count says.
_LEAST_DAMPING = 0.05
_DAMPING_WHEN_SQUARE = 3.0

# A batch of a site's inputs in the quantised model, and the weight of each token in the Hessian.
_Batch = tuple[Tensor, Tensor | float]


def _token_options(format: str, clip: float) -> dict[str, Any]:
    if format == "mxfp4":
        return {"dst_max": float(torch.tensor(min(6 / clip, 12.0)))}
    return {"clip_ratio": float(torch.tensor(clip))}


def _hessian(p1: Tensor, p2: Tensor, batches: Iterable[_Batch], **options: Any) -> Tensor:
    """GPTQ's damped Hessian for a site, from its tokens as the kernels quantise them."""
    size = len(p1) * len(p2)
    hessian, count = p1.new_zeros(size, size), 0
    for inputs, counts in batches:
        tokens = _core.dequantize(_core.flat_quant(inputs, p1, p2, **options)).mul_(counts)
        hessian += product(tokens.T, tokens)
        count += len(tokens)
    share = _LEAST_DAMPING + _DAMPING_WHEN_SQUARE * size / count
    damping = (hessian.diagonal().mean() * share).clamp(min=1e-30)
    hessian.diagonal().add_(damping)
    return hessian / damping


class HiddenStates:
    """`exact` and `quantised` are the two models' hidden states, [tokens, hidden]."""

    def __init__(self, embedded: Tensor, length: int) -> None:
        self.exact, self.quantised = embedded, embedded.clone()
        step = length * max(1, _TOKENS_PER_BATCH // length)
        self._batches = [slice(start, start + step) for start in range(0, len(embedded), step)]

    def _each(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        first = function(rows[self._batches[0]])
        result = first.new_empty(len(rows), first.shape[1])
        result[self._batches[0]] = first
        for batch in self._batches[1:]:
            result[batch] = function(rows[batch])
        return result

    def exact_states(self, block: Block) -> tuple[Tensor, Tensor]:
        """The exact model's hidden states after the block's attention, and after its MLP."""
        middle = self._each(lambda rows: block.after_attention(rows, block.sites), self.exact)
        return middle, self._each(lambda rows: block.after_mlp(rows, block.sites), middle)

    def replay(self, block: Block, vectors: dict[str, Tensor], sites: Sequence[Site]) -> None:
        """Advances both hidden states through a block that an earlier run has quantised."""
        _, self.exact = self.exact_states(block)
        block.vectors = vectors
        self.quantised = self._each(lambda rows: block(rows, sites), self.quantised)

    def error(self) -> float:
        """The mean of the tokens' relative errors."""
        total = 0.0
        for b in self._batches:
            sizes = mean_square(self.quantised[b] - self.exact[b]).sqrt()
            total += float((sizes * importance(self.exact[b])).sum())
        return total / len(self.exact)

    def quantize(
        self,
        block: Block,
        exact_states: tuple[Tensor, Tensor],
        recipes: Sequence[Recipe],
        scheme: Scheme,
        compensate: bool,
        on_site: Callable[[], None],
    ) -> list[QuantizedLayer]:
        """Quantises the block, and advances both hidden states through it.

        The sites are rounded in order, each on the inputs that the quantised ones before it give.
        """
        for site, recipe in enumerate(recipes):
            block.absorb(site, recipe.transform.scale)
        rounded: list[QuantizedLayer] = []

        def round_site(site: int, batches: Iterator[_Batch]) -> FlatQuantLinear:
            layers, (transform, token_clip, weight_clip) = block.sites[site], recipes[site]
            transform = transform._replace(scale=torch.ones_like(transform.scale))
            options = _token_options(scheme.activations, token_clip)
            # The codes approximate the original weights. Refitting those to undo earlier errors
            # gains nothing on other text, and lets one odd token erase the huge activations of
            # attention sinks.
            weight = transform.of_weights(layers.weight)
            if compensate:
                hessian = _hessian(
                    transform.p1, transform.p2, batches, format=scheme.activations, **options
                )
                codes = gptq.round_with_feedback(weight, hessian, scheme.weights, weight_clip)
            else:
                codes = gptq.round_to_nearest(weight, scheme.weights, weight_clip)
            rounded.append(
                QuantizedLayer(
                    codes, layers.bias, transform.p1, transform.p2, scheme.activations, **options
                )
            )
            on_site()
            return rounded[-1].module(torch.float32)

        def normalised(site: int) -> Iterator[_Batch]:
            return ((block.normalised(rows[b], site), 1.0) for b in self._batches)

        def reaching(inputs: Callable[[slice], Tensor], exact: Tensor) -> Iterator[_Batch]:
            return ((inputs(b), importance(exact[b])) for b in self._batches)

        rows, (middle, end) = self.quantised, exact_states
        qkv = round_site(QKV, normalised(QKV))
        heads = self._each(lambda batch: block.attended(batch, qkv), rows)
        rows += self._each(round_site(OUT, reaching(heads.__getitem__, middle)), heads)
        gate_up = round_site(GATE_UP, normalised(GATE_UP))
        down = round_site(DOWN, reaching(lambda b: block.gated(rows[b], gate_up), end))
        rows += self._each(lambda batch: down(block.gated(batch, gate_up)), rows)
        self.exact = end
        return rounded
