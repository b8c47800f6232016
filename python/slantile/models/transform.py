"""FlatQuant's transform of one layer's input: a scale for each channel, then two factors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from slantile._architectures import DOWN, Block, Model
from slantile._quant import flat_factors
from slantile.models.algebra import kronecker, product

_BALANCING_ROUNDS = 2
# The ridge on the weights' covariance, relative to its mean variance, bounds the condition number.
_WEIGHT_RIDGE = 1e-3
_SCALE_STEP = (1e-2, 1e2)


class Transform(NamedTuple):
    scale: Tensor
    p1: Tensor
    p2: Tensor

    def of_tokens(self, x: Tensor) -> Tensor:
        return kronecker(x * self.scale, self.p1, self.p2)

    def of_weights(self, weight: Tensor) -> Tensor:
        """The weights that give the same product with transformed tokens."""
        left, right = (torch.linalg.inv(p.double()).T.float() for p in (self.p1, self.p2))
        return kronecker(weight * self.scale.reciprocal(), left, right)

    def storable(self) -> "Transform":
        """Rounds the factors to bfloat16, so that bfloat16 and float32 models use the same ones."""
        p1, p2 = (p.detach().bfloat16().float().contiguous() for p in (self.p1, self.p2))
        return Transform(self.scale.detach(), p1, p2)


def factor_sizes(model: Model, block: Block) -> list[tuple[int, int]]:
    """The sizes of each site's Kronecker factors. For the attention's output: heads and width."""
    sizes = {}
    for name, size in (("hidden", model.hidden), ("intermediate", block.sites[DOWN].inputs)):
        try:
            sizes[name] = flat_factors(size)
        except ValueError as error:
            raise ValueError(f"the model cannot be transformed: its {name}_{error}") from None
    heads = (model.heads, model.head_dim)
    if max(heads) > 256:
        heads = flat_factors(heads[0] * heads[1])
    return [sizes["hidden"], heads, sizes["hidden"], sizes["intermediate"]]


def identity(m: int, n: int, like: Tensor) -> Transform:
    return Transform(like.new_ones(m * n), torch.eye(m).to(like), torch.eye(n).to(like))


def random_rotation(m: int, n: int, like: Tensor, generator: torch.Generator) -> Transform:
    p1, p2 = (torch.linalg.qr(torch.randn(size, size, generator=generator)).Q for size in (m, n))
    return Transform(like.new_ones(m * n), p1.to(like), p2.to(like))


def flat_rotation(size: int) -> Tensor:
    """An orthogonal matrix whose entries have one magnitude, or nearly: it spreads an outlier."""
    prime = size - 1
    if size % 4 == 0 and all(prime % divisor for divisor in range(2, math.isqrt(prime) + 1)):
        # Paley's Hadamard matrix, from the squares modulo the prime.
        index = torch.arange(prime)
        is_square = torch.zeros(prime, dtype=torch.bool)
        is_square[index[1:] ** 2 % prime] = True
        signs = torch.ones(size, size)
        signs[1:, 1:] = torch.where(is_square[(index[:, None] - index) % prime], 1.0, -1.0)
        return signs / math.sqrt(size)
    if size % 2 == 0:
        pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
        return torch.kron(pair, flat_rotation(size // 2))
    angles = torch.outer(torch.arange(size), torch.arange(size)) % size * (2 * math.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)  # The Hartley transform.


def flat(m: int, n: int, like: Tensor) -> Transform:
    return Transform(like.new_ones(m * n), flat_rotation(m).to(like), flat_rotation(n).to(like).T)


def _power(symmetric: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(symmetric)
    result: Tensor = vectors * values**exponent @ vectors.T
    return result


def _covariance(rows: Tensor, ridge: float) -> Tensor:
    covariance = product(rows.T, rows).double()
    covariance /= covariance.diagonal().mean().clamp(min=1e-300)
    covariance.diagonal().add_(ridge)
    return covariance


def _balancing_factor(tokens: Tensor, weights: Tensor, ridge: float) -> Tensor:
    """The symmetric P, of determinant 1, that minimises |tokens @ P| * |weights @ P^-1|."""
    a, b = _covariance(tokens, ridge), _covariance(weights, _WEIGHT_RIDGE)
    root, inverse_root = _power(a, 0.5), _power(a, -0.5)
    factor = _power(inverse_root @ _power(root @ b @ root, 0.5) @ inverse_root, 0.5)
    result: Tensor = factor / (torch.logdet(factor) / len(factor)).exp()
    return result.float()


def _channel_shares(rows: Tensor, p1: Tensor, p2: Tensor, ridge: float, tied: Tensor) -> Tensor:
    """Each channel's share of the transformed rows' squared size, with a mean of 1 + ridge."""
    shares = (kronecker(rows, p1.T @ p1, p2 @ p2.T) * rows).sum(0)
    pooled = torch.zeros_like(shares).index_add_(0, tied, shares)[tied].clamp(min=0)
    return pooled / pooled.mean().clamp(min=1e-30) + ridge


def balanced_scale(tokens: Tensor, weights: Tensor, ridge: float) -> Tensor:
    """The scale that `balanced` finds when the factors are orthogonal. `tokens` may be empty."""

    def shares(squares: Tensor, ridge: float) -> Tensor:
        return squares / squares.mean().clamp(min=1e-30) + ridge

    x, w = (rows.double().square().sum(0) for rows in (tokens, weights))
    scale = torch.ones_like(w)
    for _ in range(_BALANCING_ROUNDS):
        ratios = shares(w / scale**2, _WEIGHT_RIDGE) / shares(x * scale**2, ridge)
        scale *= ratios.clamp(*_SCALE_STEP) ** 0.25
    return (scale / scale.log().mean().exp()).float()


def balanced(
    tokens: Tensor, weights: Tensor, m: int, n: int, tied: Tensor, ridge: float
) -> Transform:
    """The transform that is best if rounding errors are white noise.

    That noise is proportional to the size of the transformed tokens times that of the transformed
    weights. With two parts of the transform fixed, the third that minimises the product has a
    closed form, so they take turns. A rotation then spreads the outliers, and changes no norm.
    A large `ridge` attends to the weights alone. Channels with one value in `tied` share a scale.
    """
    scale, p1, p2 = identity(m, n, tokens)
    for _ in range(_BALANCING_ROUNDS):
        left, right = torch.linalg.inv(p1).T, torch.linalg.inv(p2).T
        of_weights = _channel_shares(weights / scale, left, right, _WEIGHT_RIDGE, tied)
        of_tokens = _channel_shares(tokens * scale, p1, p2, ridge, tied)
        scale = scale * (of_weights / of_tokens).clamp(*_SCALE_STEP) ** 0.25

        x = Transform(scale, p1, p2).of_tokens(tokens).view(-1, m, n)
        w = Transform(scale, p1, p2).of_weights(weights).view(-1, m, n)
        step = _balancing_factor(x.flatten(0, 1), w.flatten(0, 1), ridge)
        x, w, p2 = product(x, step), product(w, torch.linalg.inv(step)), p2 @ step
        p1 = _balancing_factor(x.mT.flatten(0, 1), w.mT.flatten(0, 1), ridge) @ p1
    rotation = flat(m, n, tokens)
    return Transform(scale, rotation.p1 @ p1, p2 @ rotation.p2)
