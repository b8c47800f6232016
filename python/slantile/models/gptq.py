"""Rounding weights so that their errors cancel on the inputs that the layer will see.

This is GPTQ (arXiv 2210.17323): columns are rounded in turn, and each takes up the errors of those
before it. Everything here is transposed, [H, O], so that a column of the weights is contiguous.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from slantile import _core
from slantile._model_settings import Settings
from slantile._quant import Quantized
from slantile.models import rounding
from slantile.models.algebra import gram, mean_square, product

_COLUMNS_PER_STEP = 64
# The steps that round normal values best, in standard deviations. A row's deviation is a steadier
# guide than its peak, but no row is clipped to less than this share of the usual clipping.
_NORMAL_STEPS = {"int4": 0.335, "int5": 0.19, "int6": 0.106}
_LEAST_CLIP = 0.7
# MXFP4's scales jump by powers of two, so each row tries these times the usual clipping.
_MX_CLIP_FACTORS = (0.85, 0.925, 1.0, 1.075)
_SWEEPS = 2
# The Hessian's damping, relative to its mean diagonal, is the first of these plus the second times
# columns / tokens. Neighbouring tokens are alike, so GPTQ overfits sooner than their count says.
_LEAST_DAMPING = 0.05
_DAMPING_WHEN_SQUARE = 2.0
# No token counts as more than this many times the median's size. An attention sink can be a
# thousand times larger, and would raise the damping above all that the other tokens add.
_LARGEST_TOKEN = 3.0

# Some of a site's tokens as the kernels quantise them, and the weight of each in the Hessian.
Batch = tuple[Quantized, Tensor | float]


def _weighted(batch: Batch) -> Tensor:
    tokens: Tensor = _core.dequantize(batch[0])
    sizes = mean_square(tokens).sqrt().clamp_(min=1e-20)
    return tokens.mul_((_LARGEST_TOKEN * sizes.median() / sizes).clamp_(max=1) * batch[1])


def hessian(batches: Sequence[Batch], like: Tensor) -> Tensor:
    """The damped Hessian of a site."""
    size, count = batches[0][0].shape[1], sum(tokens.shape[0] for tokens, _ in batches)
    total = gram(map(_weighted, batches), size, like)
    share = _LEAST_DAMPING + _DAMPING_WHEN_SQUARE * size / count
    damping = (total.diagonal().mean() * share).clamp(min=1e-30)
    total.diagonal().add_(damping)
    return total.div_(damping)


def _scales(weight: Tensor, format: str, clip: float) -> Tensor:
    peaks = rounding.groups(weight, format).abs().amax(-1)
    return rounding.scale_for(peaks, format, clip)


def round_to_nearest(weight: Tensor, format: str, clip: float) -> Quantized:
    scales = _scales(weight, format, clip)
    steps = rounding.per_value(scales, format, weight.shape[1])
    return rounding.encode(rounding.nearest(weight / steps, format), scales, format)


def _round_in_turn(
    wanted: Tensor, steps: Tensor, feedback: Tensor, pivots: Tensor, format: str
) -> tuple[Tensor, Tensor]:
    """One pass of GPTQ. Returns the codes' values, and the squared error of each output."""
    values, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    targets = wanted.clone()
    for start in range(0, len(wanted), _COLUMNS_PER_STEP):
        end = min(start + _COLUMNS_PER_STEP, len(wanted))
        targets[start:end] += product(feedback[start:end, :start], errors[:start])
        columns = (part[start:end] for part in (targets, wanted, steps, values, errors))
        for j, (target, exact, step, value, error) in enumerate(zip(*columns, strict=True), start):
            target.addmv_(errors[start:j].T, feedback[j, start:j])
            value.copy_(rounding.nearest(target / step, format))
            torch.addcmul(exact, value, step, value=-1.0, out=error)
    return values, pivots @ targets.addcmul_(values, steps, value=-1.0).square_()


def _sweep(wanted: Tensor, values: Tensor, steps: Tensor, coupling: Tensor, format: str) -> None:
    """Coordinate descent: rounds each code again, given the others. No output's error grows."""
    errors = torch.addcmul(wanted, values, steps, value=-1.0)
    for start in range(0, len(wanted), _COLUMNS_PER_STEP):
        end = min(start + _COLUMNS_PER_STEP, len(wanted))
        moves = product(coupling[start:end], errors)
        changes = torch.empty_like(moves)
        columns = (moves, changes, values[start:end], steps[start:end])
        for i, (move, change, value, step) in enumerate(zip(*columns, strict=True)):
            move.addmv_(changes[:i].T, coupling[start + i, start : start + i])
            better = rounding.nearest(torch.addcdiv(value, move, step), format)
            torch.mul(value.sub_(better), step, out=change)
            value.copy_(better)
        errors[start:end] += changes


def _scales_to_try(weight: Tensor, format: str, clip: float) -> list[Tensor]:
    if format == "mxfp4":
        return [_scales(weight, format, clip * factor) for factor in _MX_CLIP_FACTORS]
    if clip == 1:
        return [_scales(weight, format, clip)]
    normal = mean_square(weight).sqrt() * _NORMAL_STEPS[format]
    return [normal.maximum(_scales(weight, format, clip * _LEAST_CLIP))]


def round_with_feedback(weight: Tensor, hessian: Tensor, format: str, clip: float) -> Quantized:
    """Codes q that make each (w - q) @ hessian @ (w - q) small. `hessian` is positive definite."""
    # The inputs that matter most go first, while there are many columns left to make up for them.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    hessian = hessian[order][:, order]
    lower = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).T
    pivots = lower.diagonal().square()
    feedback = (lower / lower.diagonal()[:, None]).contiguous()
    del lower
    wanted = weight.T[order].contiguous()

    def steps_of(scales: Tensor) -> Tensor:
        if scales.shape[1] == 1:
            return scales.T.expand(len(order), -1)
        return rounding.per_value(scales, format, len(order)).T[order].contiguous()

    scales, *others = _scales_to_try(weight, format, clip)
    values, least = _round_in_turn(wanted, steps_of(scales), feedback, pivots, format)
    for tried in others:
        found, error = _round_in_turn(wanted, steps_of(tried), feedback, pivots, format)
        values = torch.where(error < least, found, values)
        scales = torch.where((error < least)[:, None], tried, scales)
        least = torch.minimum(error, least)

    del feedback
    steps, coupling = steps_of(scales), hessian / hessian.diagonal()[:, None]
    for _ in range(_SWEEPS):
        _sweep(wanted, values, steps, coupling, format)
    return rounding.encode(values[order.argsort()].T.contiguous(), scales, format)


def is_used(format: str, settings: Settings) -> bool:
    """Whether weights in this format need a Hessian. With 8 bits there is too little to gain."""
    return settings.rounding == "gptq" and format != "int8"


def round_as(weight: Tensor, hessian: Tensor | None, format: str, settings: Settings) -> Quantized:
    """Rounds as the settings ask. Without a transform, rows are not normal, and are not clipped."""
    clip = 1.0 if settings.transform == "none" else rounding.NORMAL_CLIPS[format]
    if hessian is not None and is_used(format, settings):
        return round_with_feedback(weight, hessian, format, clip)
    return round_to_nearest(weight, format, clip)
