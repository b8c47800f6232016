"""Training of a site's transform and clipping, as in FlatQuant (arXiv 2410.09426)."""

import torch
from torch import Tensor

from slantile._model_settings import Scheme
from slantile.models import rounding
from slantile.models.algebra import product
from slantile.models.transform import Transform

_ROWS_PER_STEP = 512
_FACTOR_RATE, _SCALE_RATE, _CLIP_RATE = 2e-2, 1e-2, 3e-2


def _draw(rows: Tensor, generator: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator)[:_ROWS_PER_STEP]]


def learn(
    tokens: Tensor,
    weights: Tensor,
    start: Transform,
    tied: Tensor,
    scheme: Scheme,
    steps: int,
    generator: torch.Generator,
) -> tuple[Transform, float]:
    """The transform and the tokens' clipping with which rounding best keeps tokens @ weights.T.

    Each part of the transform is its initial value times an exponential, so it stays invertible.
    """
    log_scale, left, right = (torch.zeros_like(part, requires_grad=True) for part in start)
    clip = tokens.new_tensor(rounding.NORMAL_CLIPS[scheme.activations]).logit().requires_grad_()

    def current() -> Transform:
        # Adam moves all entries equally far. Dividing by the root of a factor's size makes large
        # and small factors change at the same rate.
        p1, p2 = (torch.matrix_exp(p / len(p) ** 0.5) for p in (left, right))
        return Transform(start.scale * log_scale[tied].exp(), p1 @ start.p1, start.p2 @ p2)

    groups = [([left, right], _FACTOR_RATE), ([log_scale], _SCALE_RATE), ([clip], _CLIP_RATE)]
    optimizer = torch.optim.Adam([{"params": p, "lr": rate} for p, rate in groups], eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    for _ in range(steps):
        x, w = _draw(tokens, generator), _draw(weights, generator)
        with torch.enable_grad():
            transform = current()
            rounded = product(
                rounding.simulate(transform.of_tokens(x), scheme.activations, clip.sigmoid()),
                rounding.simulate(
                    transform.of_weights(w), scheme.weights, rounding.NORMAL_CLIPS[scheme.weights]
                ).T,
            )
            # The logarithm keeps one bad batch from taking a step that the others cannot undo.
            ((rounded - product(x, w.T)).square().sum() + 1e-20).log().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return current(), float(clip.sigmoid())
