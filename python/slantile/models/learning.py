"""FlatQuant's training (arXiv 2410.09426) of one block's transforms and clipping."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from slantile._model_settings import Scheme
from slantile.models import rounding, transform
from slantile.models.algebra import importance, mean_square, product, relative_error
from slantile.models.block import Affine, Block
from slantile.models.transform import Transform

_TOKENS_PER_STEP = 512
_SENSITIVITY_TOKENS = 2048
_RATES = {"factors": 2e-2, "scale": 1e-2, "clips": 3e-2}
_INITIAL_CLIPS = {"int8": 0.995, "int4": 0.75, "mxfp4": 0.84}
# The ridge on the tokens' covariance. A larger one makes the initial transform favour the weights,
# which suits 8-bit tokens, whose rounding error is small.
_TOKEN_RIDGE = {"int8": 2.0, "int4": 0.6, "mxfp4": 0.6}


class Recipe(NamedTuple):
    """How one site is quantised. A clip is the share of the largest magnitude that is kept."""

    transform: Transform
    token_clip: float
    weight_clip: Tensor | float  # A learned one has shape [O, 1].


def untrained(transform: Transform, scheme: Scheme) -> Recipe:
    """A recipe for `transform`, with the clipping that suits normally distributed values."""
    return Recipe(
        transform.storable(), _INITIAL_CLIPS[scheme.activations], _INITIAL_CLIPS[scheme.weights]
    )


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


class _TrainableSite(nn.Module):
    """A site with fake quantisation, whose transform and clipping are parameters.

    Each part of the transform is its initial value times an exponential, so it stays invertible.
    """

    def __init__(self, layers: Affine, start: Transform, tied: Tensor, scheme: Scheme) -> None:
        super().__init__()
        self.layers, self.start, self.tied, self.scheme = layers, start, tied, scheme
        self.left = nn.Parameter(torch.zeros_like(start.p1))
        self.right = nn.Parameter(torch.zeros_like(start.p2))
        self.scale = nn.Parameter(torch.zeros_like(start.scale))
        first = layers.weight.new_full
        self.token_clip = nn.Parameter(first((), _logit(_INITIAL_CLIPS[scheme.activations])))
        self.weight_clip = nn.Parameter(
            first((len(layers.weight), 1, 1), _logit(_INITIAL_CLIPS[scheme.weights]))
        )

    def transform(self) -> Transform:
        # Adam moves all entries equally far. Dividing by the root of a factor's size makes large
        # and small factors change at the same rate.
        left, right = (torch.matrix_exp(p / len(p) ** 0.5) for p in (self.left, self.right))
        return Transform(
            self.start.scale * self.scale[self.tied].exp(),
            left @ self.start.p1,
            self.start.p2 @ right,
        )

    def forward(self, rows: Tensor) -> Tensor:
        current = self.transform()
        x = rounding.simulate(
            current.of_tokens(rows), self.scheme.activations, self.token_clip.sigmoid()
        )
        w = rounding.simulate(
            current.of_weights(self.layers.weight), self.scheme.weights, self.weight_clip.sigmoid()
        )
        return product(x, w.T, self.layers.bias)

    @torch.no_grad()
    def recipe(self) -> Recipe:
        return Recipe(
            self.transform().storable(),
            float(self.token_clip.sigmoid()),
            self.weight_clip.sigmoid()[:, 0],
        )


def _weighted_by_sensitivity(
    block: Block, rows: Tensor, generator: torch.Generator
) -> list[tuple[Tensor, Tensor]]:
    """Each site's tokens and weights, scaled by how much the block's output depends on them."""
    seen = []

    def recording(layers: Affine, tokens: Tensor) -> Tensor:
        seen.append((tokens.detach(), layers(tokens)))
        return seen[-1][1]

    with torch.enable_grad():
        sites = [functools.partial(recording, layers) for layers in block.sites]
        output = block(rows.clone().requires_grad_(), sites)
        probe = torch.randn(output.shape, generator=generator).to(output)
        gradients = torch.autograd.grad(
            output, [result for _, result in seen], probe * importance(output.detach())
        )
    weighted = []
    for (tokens, _), gradient, layers in zip(seen, gradients, block.sites, strict=True):
        x = tokens * mean_square(gradient).sqrt()
        w = layers.weight * mean_square(gradient.T).sqrt()
        weighted.append((x / x.norm().clamp(min=1e-20), w / w.norm().clamp(min=1e-20)))
    return weighted


def _draw(rows: Tensor, length: int, tokens: int, generator: torch.Generator) -> Tensor:
    """The row numbers of random whole sequences, with about `tokens` rows in all."""
    chosen = torch.randperm(len(rows) // length, generator=generator)[: max(1, tokens // length)]
    return (chosen[:, None] * length + torch.arange(length)).flatten()


def learn(
    block: Block,
    inputs: Tensor,
    outputs: Tensor,
    sizes: Sequence[tuple[int, int]],
    scheme: Scheme,
    steps: int,
    generator: torch.Generator,
    on_step: Callable[[], None],
) -> list[Recipe]:
    """Recipes with which the block best turns `inputs` into its exact `outputs`."""
    sample = inputs[_draw(inputs, block.length, _SENSITIVITY_TOKENS, generator)]
    trained = []
    for site, (tokens, weights) in enumerate(_weighted_by_sensitivity(block, sample, generator)):
        tied = block.scale_sources(site)
        ridge = _TOKEN_RIDGE[scheme.activations]
        start = transform.balanced(tokens, weights, *sizes[site], tied, ridge)
        trained.append(_TrainableSite(block.sites[site], start, tied, scheme))

    parts = {
        "factors": [p for s in trained for p in (s.left, s.right)],
        "scale": [s.scale for s in trained],
        "clips": [p for s in trained for p in (s.token_clip, s.weight_clip)],
    }
    optimizer = torch.optim.Adam(
        [{"params": parts[name], "lr": rate} for name, rate in _RATES.items()], eps=1e-12
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    for _ in range(steps):
        batch = _draw(inputs, block.length, _TOKENS_PER_STEP, generator)
        with torch.enable_grad():
            # The logarithm keeps one bad batch from taking a step that the others cannot undo.
            error = relative_error(block(inputs[batch], trained), outputs[batch])
            (error + 1e-12).log().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        on_step()
    return [site.recipe() for site in trained]
