"""From each site's sensitivity: its transform, and the formats of its weights."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slantile._architectures import DOWN, GATE_UP, QKV, Model
from slantile._formats import FORMATS
from slantile._model_settings import SCHEMES, Settings
from slantile.models import learning, rounding, transform
from slantile.models.algebra import gram, mean_square
from slantile.models.block import Block
from slantile.models.sensitivity import Sensitivity
from slantile.models.transform import Transform

_MOST_ROWS = 1024
_TRIAL_ROWS = 4096  # The most tokens on which the gain of GPTQ is estimated.
# The ridge on the tokens' covariance. A larger one makes the transform favour the weights, which
# suits 8-bit tokens, whose rounding error is small.
_TOKEN_RIDGE = {"w4a8": 2.0, "w8a8": 0.6, "w4a4": 0.6, "mxfp4": 0.6}
# The share of a site's error that comes from rounding its tokens, and not its weights.
_TOKEN_SHARE = {"w4a8": 0.0, "w8a8": 0.5, "w4a4": 0.6, "mxfp4": 0.6}
# An expert's own statistics count as much as the prior once it has seen this many tokens.
_TOKENS_TO_TRUST = 32
# The relative squared error of a normal row in each format. That of int8 is without GPTQ.
_ERRORS = {"int4": 1.2e-2, "int5": 3.5e-3, "int6": 1.0e-3, "int8": 2e-4}
_SCALE_BITS = 32
_GREATEST_FIRST_WEIGHT = 16.0


class SitePlan(NamedTuple):
    """How a site is transformed, and what rounding each of its layers would cost.

    The scale of the experts' down projections has a row for each expert. A cost is in proportion
    to the KL divergence that a given relative error in the layer's weights adds. `first_weight` is
    how much more an error in a sequence's first token counts, on which attention dwells.
    """

    scale: Tensor
    p1: Tensor
    p2: Tensor
    token_clip: Tensor
    first_weight: Tensor
    costs: Tensor


def condensed(rows: Tensor, count: int) -> Tensor:
    """At most `count` rows with about the same rows.T @ rows. Large rows are likelier to stay."""
    if len(rows) <= count:
        return rows
    sizes = mean_square(rows).double()
    ends = sizes[:, 0].cumsum(0)
    share = ends[-1] / count
    marks = (torch.arange(count, device=rows.device) + 0.5) * share
    kept = torch.searchsorted(ends, marks).clamp_(max=len(rows) - 1)
    return rows[kept] * (share / sizes[kept].clamp(min=1e-300)).sqrt().float()


def _of_size(rows: Tensor, size: float = 1.0) -> Tensor:
    scaled: Tensor = rows * (size / rows.norm().clamp(min=1e-30))
    return scaled


def fit(
    tokens: Tensor,
    gradients: Tensor,
    weights: Tensor,
    sizes: tuple[int, int],
    tied: Tensor,
    settings: Settings,
    generator: torch.Generator,
) -> tuple[Transform, float]:
    """A site's transform and its tokens' clipping, from rows weighted by their sensitivity."""
    scheme = SCHEMES[settings.scheme]
    if settings.transform == "none":
        return transform.identity(*sizes, tokens), 1.0
    clip = rounding.NORMAL_CLIPS[scheme.activations]
    if settings.transform == "random":
        return transform.random_rotation(*sizes, tokens, generator).storable(), clip
    # An error in a token reaches the predictions through `gradients`, as one in a weight does
    # through `weights`. So the inverse transform should make both small.
    share = _TOKEN_SHARE[settings.scheme]
    readers = torch.cat([_of_size(weights, (1 - share) ** 0.5), _of_size(gradients, share**0.5)])
    tokens, readers = _of_size(tokens), condensed(readers, _MOST_ROWS)
    found = transform.balanced(tokens, readers, *sizes, tied, _TOKEN_RIDGE[settings.scheme])
    if settings.steps:
        found, clip = learning.learn(
            tokens, readers, found, tied, scheme, settings.steps, generator
        )
    return found.storable(), clip


def _unpredictable_share(tokens: Tensor) -> Tensor:
    """The share of the rounding error that GPTQ leaves, on tokens that it was not fitted to.

    That is the part of each channel which the channels before it do not predict.
    """
    tokens = tokens * mean_square(tokens).clamp(min=1e-30).rsqrt()
    seen, unseen = tokens.tensor_split([len(tokens) * 3 // 4])
    hessian = gram([seen], seen.shape[1], seen)
    hessian.diagonal().add_(0.05 * len(seen) + len(hessian))
    lower = torch.linalg.cholesky(hessian)
    left = torch.linalg.solve_triangular(lower / lower.diagonal(), unseen.T, upper=False)
    share: Tensor = left.square().sum() / unseen.square().sum().clamp(min=1e-30)
    return share


def _pooled(parts: Sequence[Tensor]) -> Tensor:
    return condensed(torch.cat(list(parts)), _MOST_ROWS)


def plan_site(
    block: Block,
    site: int,
    measures: Sequence[Sensitivity],
    sizes: tuple[int, int],
    settings: Settings,
    generator: torch.Generator,
) -> SitePlan:
    """`measures` has an entry for each expert of the site."""
    outputs = torch.stack([measure.outputs for measure in measures])
    # An expert that no token has reached counts as a tenth of an average one.
    outputs = outputs.lerp(outputs.mean(0), 0.1).sqrt()
    is_apart = site == DOWN and len(measures) > 1 and settings.transform == "learned"
    scales, tokens, gradients, weights = [], [], [], []
    for layers, measure, row_sizes in zip(block.sites[site], measures, outputs, strict=True):
        rows, scale = layers.weight * row_sizes[:, None], torch.ones_like(layers.weight[0])
        if is_apart:
            doubt = 1 + _TOKENS_TO_TRUST / max(1, len(measure.tokens))
            ridge = _TOKEN_RIDGE[settings.scheme] * doubt
            scale = transform.balanced_scale(measure.tokens, rows, ridge)
        scales.append(scale)
        tokens.append(measure.tokens * scale)
        gradients.append(measure.gradients / scale)
        count = max(32, _MOST_ROWS // len(measures))
        weights.append([condensed(part, count) / scale for part in rows.split(block.widths(site))])

    sample, by_layer = _pooled(tokens), [_pooled(parts) for parts in zip(*weights, strict=True)]
    tied = block.scale_sources(site)
    found, clip = fit(
        sample, _pooled(gradients), torch.cat(by_layer), sizes, tied, settings, generator
    )
    costs = sample.new_zeros(len(by_layer))
    if SCHEMES[settings.scheme].mixes:
        growth = found.of_tokens(_of_size(sample)).square().sum()
        spread = torch.cat(tokens)[:: -(-sum(map(len, tokens)) // _TRIAL_ROWS)]
        costs = torch.stack([found.of_weights(rows).square().sum() for rows in by_layer])
        costs *= growth * _unpredictable_share(found.of_tokens(spread))
    scale = found.scale * torch.stack(scales) if is_apart else found.scale
    first_weight = sample.new_ones(())
    if site == QKV:
        by_position = mean_square(measures[0].tokens).view(-1, block.length).mean(0)
        first_weight = (by_position[0] / by_position[1:].mean().clamp(min=1e-30)).sqrt()
        first_weight.clamp_(1.0, _GREATEST_FIRST_WEIGHT)
    return SitePlan(scale, found.p1, found.p2, torch.tensor(clip), first_weight, costs)


def choose_formats(model: Model, costs: dict[str, float], bits: float) -> dict[str, str]:
    """The format of each layer of the blocks, at a mean of at most `bits` with the rows' scales.

    All start as int4. Each further bit goes where it removes the most cost for its bytes. The gate
    and the up projection stay in one format, so that one kernel can compute both.
    """
    units = [
        layers
        for block in model.blocks
        for index, site in enumerate(block.sites)
        for layers in ([site.layers] if index == GATE_UP else [(layer,) for layer in site.layers])
    ]
    rows = [sum(layer.outputs * max(1, layer.experts) for layer in unit) for unit in units]
    sizes = [count * unit[0].inputs for count, unit in zip(rows, units, strict=True)]
    ladder, levels = list(_ERRORS), [0] * len(units)
    spare = (bits - FORMATS[ladder[0]].bits) * sum(sizes) - _SCALE_BITS * sum(rows)

    def next_step(unit: int) -> tuple[float, int, int]:
        narrow, wide = ladder[levels[unit] : levels[unit] + 2]
        price = (FORMATS[wide].bits - FORMATS[narrow].bits) * sizes[unit]
        cost = sum(costs[layer.name] for layer in units[unit])
        return cost * (_ERRORS[wide] - _ERRORS[narrow]) / price, unit, price

    steps = sorted(map(next_step, range(len(units))))
    while steps:
        _, unit, price = heapq.heappop(steps)
        if price <= spare:
            spare -= price
            levels[unit] += 1
            if levels[unit] + 1 < len(ladder):
                heapq.heappush(steps, next_step(unit))
    return {
        layer.name: ladder[level]
        for unit, level in zip(units, levels, strict=True)
        for layer in unit
    }
