"""How tokens go to their experts and come back, for 16-bit and quantised experts alike."""

import torch
from torch import Tensor


def sort_choices(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the flattened `chosen` [T, K] by expert, and each expert's count."""
    ranked, order = chosen.flatten().long().sort(stable=True)
    return order, ranked.new_zeros(experts).scatter_add(0, ranked, torch.ones_like(ranked))


def add_choices(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """Each token's sum of its experts' `rows`, which are in `order`, times `weights` [T, K].

    The terms are added in the router's order, which no other token can change.
    """
    places = torch.empty_like(order).scatter(
        0, order, torch.arange(len(order), device=order.device)
    )
    choices = zip(places.view_as(weights).unbind(1), weights.float().split(1, 1), strict=True)
    terms = (rows.index_select(0, place).mul_(weight) for place, weight in choices)
    total = next(terms)
    for term in terms:
        total += term
    return total
