"""The calibration tokens on their way through the exact and the quantised model, block by block."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from slantile import _core
from slantile._model_settings import Scheme
from slantile.models import gptq
from slantile.models.algebra import importance, product, relative_error
from slantile.models.architecture import DOWN, GATE_UP, OUT, QKV
from slantile.models.block import Affine, Block, Site
from slantile.models.layers import QuantizedLayer
from slantile.models.learning import Recipe
from slantile.torch import FlatQuantLinear

_TOKENS_PER_BATCH = 1024
# The Hessian's damping, relative to its mean diagonal, and what is added when there are as few
# tokens as columns. Neighbouring tokens are alike, so a fit overfits sooner than their count says.
_LEAST_DAMPING = 0.05
_DAMPING_WHEN_SQUARE = 3.0

# A batch of a site's inputs in the quantised model, what it should make of them (or the exact
# inputs, for a site that only has to match the exact one), and how much each token counts.
_Batch = tuple[Tensor, Tensor, Tensor | None]


def _token_options(format: str, clip: float) -> dict[str, Any]:
    if format == "mxfp4":
        return {"dst_max": float(torch.tensor(min(6 / clip, 12.0)))}
    return {"clip_ratio": float(torch.tensor(clip))}


def _regress(
    layers: Affine, recipe: Recipe, format: str, batches: Iterable[_Batch]
) -> tuple[Tensor, Tensor]:
    """The weights that best turn quantised tokens into the targets, and that fit's Hessian.

    They differ from the exact weights by making up for errors that earlier layers have made. The
    damping pulls them towards the exact ones, the more so when there are few tokens.
    """
    _, p1, p2 = recipe.transform
    options = _token_options(format, recipe.token_clip)
    size = layers.weight.shape[1]
    hessian, cross, count = layers.weight.new_zeros(size, size), None, 0
    for inputs, targets, counts in batches:
        tokens = _core.dequantize(_core.flat_quant(inputs, p1, p2, format=format, **options))
        if counts is not None:
            targets = targets if layers.bias is None else targets - layers.bias
            tokens, targets = tokens.mul_(counts), targets * counts
        hessian += product(tokens.T, tokens)
        cross = product(targets.T, tokens) + (0 if cross is None else cross)
        count += len(tokens)
    assert cross is not None
    if counts is None:
        cross = product(layers.weight, cross)

    share = _LEAST_DAMPING + _DAMPING_WHEN_SQUARE * size / count
    damping = (hessian.diagonal().mean() * share).clamp(min=1e-30)
    hessian.diagonal().add_(damping)
    cross += damping * recipe.transform.of_weights(layers.weight)
    weight = torch.cholesky_solve(cross.T, torch.linalg.cholesky(hessian)).T.contiguous()
    return weight, hessian / damping


class Stream:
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
        """After the block's attention, and after all of it."""
        middle = self._each(lambda rows: block.after_attention(rows, block.sites), self.exact)
        return middle, self._each(lambda rows: block.after_mlp(rows, block.sites), middle)

    def replay(self, block: Block, vectors: dict[str, Tensor], sites: Sequence[Site]) -> None:
        """Passes a block that is quantised already."""
        _, self.exact = self.exact_states(block)
        block.vectors = vectors
        self.quantised = self._each(lambda rows: block(rows, sites), self.quantised)

    def error(self) -> float:
        """The root mean square of the tokens' relative errors."""
        total = sum(
            float(relative_error(self.quantised[b], self.exact[b])) * len(self.exact[b])
            for b in self._batches
        )
        return float((total / len(self.exact)) ** 0.5)

    def quantize(
        self,
        block: Block,
        exact_states: tuple[Tensor, Tensor],
        recipes: Sequence[Recipe],
        scheme: Scheme,
        compensate: bool,
        on_site: Callable[[], None],
    ) -> list[QuantizedLayer]:
        """Rounds the block's sites in order, each on the quantised ones' output, and passes it."""
        for site, recipe in enumerate(recipes):
            block.absorb(site, recipe.transform.scale)
        rounded: list[QuantizedLayer] = []

        def round_site(site: int, batches: Iterator[_Batch]) -> FlatQuantLinear:
            layers, (transform, token_clip, weight_clip) = block.sites[site], recipes[site]
            transform = transform._replace(scale=torch.ones_like(transform.scale))
            if compensate:
                recipe = Recipe(transform, token_clip, weight_clip)
                weight, hessian = _regress(layers, recipe, scheme.activations, batches)
                codes = gptq.round_with_feedback(weight, hessian, scheme.weights, weight_clip)
            else:
                weight = transform.of_weights(layers.weight)
                codes = gptq.round_to_nearest(weight, scheme.weights, weight_clip)
            options = _token_options(scheme.activations, token_clip)
            rounded.append(
                QuantizedLayer(
                    codes, layers.bias, transform.p1, transform.p2, scheme.activations, **options
                )
            )
            on_site()
            return rounded[-1].module(torch.float32)

        def matching(site: int, exact: Tensor) -> Iterator[_Batch]:
            for b in self._batches:
                yield block.normalised(rows[b], site), block.normalised(exact[b], site), None

        def reaching(inputs: Callable[[slice], Tensor], exact: Tensor) -> Iterator[_Batch]:
            for b in self._batches:
                yield inputs(b), exact[b] - rows[b], importance(exact[b])

        rows, (middle, end) = self.quantised, exact_states
        qkv = round_site(QKV, matching(QKV, self.exact))
        heads = self._each(lambda batch: block.attended(batch, qkv), rows)
        rows += self._each(round_site(OUT, reaching(heads.__getitem__, middle)), heads)
        gate_up = round_site(GATE_UP, matching(GATE_UP, middle))
        down = round_site(DOWN, reaching(lambda b: block.gated(rows[b], gate_up), end))
        rows += self._each(lambda batch: down(block.gated(batch, gate_up)), rows)
        self.exact = end
        return rounded
