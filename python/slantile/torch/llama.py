"""Splits the attention heads and MLP channels of a Llama-style model among ranks."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

import slantile as st
from slantile._architectures import ATTENTION_LAYERS, HEAD_NORMS, MLP_LAYERS
from slantile.torch.layers import Linear
from slantile.torch.parallel import ColumnParallelLinear, GatheredLinear, share_of
from slantile.torch.split_check import Cut, check_cuts

_Model = TypeVar("_Model", bound=nn.Module)

_QUERIES, _KEYS, _VALUES, _OUTPUT = ATTENTION_LAYERS


def _check_block(name: str, block: nn.Module, projections: tuple[str, ...], head_dim: int) -> None:
    for projection in projections:
        kind = type(getattr(block, projection))
        if kind not in (nn.Linear, Linear):
            raise TypeError(f"{name}.{projection} is a {kind.__name__}; expected a plain nn.Linear")
    for other, parameter in block.named_parameters():
        owner = other.partition(".")[0]
        is_head_norm = owner in HEAD_NORMS and parameter.shape == (head_dim,)
        if owner not in projections and not is_head_norm:
            raise ValueError(
                f"{name}.{other} is no part of a Llama-style block, and cannot be split"
            )


def _cut_mlp(name: str, block: Any, rank: int, size: int) -> Cut:
    _check_block(name, block, MLP_LAYERS, head_dim=0)
    channels = share_of(getattr(block, MLP_LAYERS[-1]).in_features, rank, size)
    return Cut(name, block, dict.fromkeys(MLP_LAYERS, channels))


def _cut_attention(name: str, block: Any, rank: int, size: int) -> Cut:
    """A key and value head stays with its query heads, or is copied if ranks outnumber them."""
    width = getattr(block, "head_dim", 0)
    if not width or not hasattr(block, "num_key_value_groups"):
        raise ValueError(
            f"{name} has no head_dim or num_key_value_groups, as Llama's attention has"
        )
    _check_block(name, block, ATTENTION_LAYERS, width)
    heads = getattr(block, _OUTPUT).in_features // width
    key_heads = getattr(block, _KEYS).out_features // width
    if getattr(block, _QUERIES).out_features != heads * width:
        raise ValueError(f"{name}.{_QUERIES} gives more than queries, and cannot be split")
    if size > heads:
        raise ValueError(f"{name} has {heads} heads, too few for {size} ranks")
    per_key = heads // key_heads
    if size <= key_heads:
        keys = share_of(key_heads, rank, size)
        queries = range(keys.start * per_key, keys.stop * per_key)
    else:
        key = next(key for key in range(key_heads) if rank in share_of(size, key, key_heads))
        holders = share_of(size, key, key_heads)
        within = share_of(per_key, holders.index(rank), len(holders))
        keys = range(key, key + 1)
        queries = range(key * per_key + within.start, key * per_key + within.stop)
    wide = [range(part.start * width, part.stop * width) for part in (queries, keys, keys, queries)]
    return Cut(
        name, block, dict(zip(ATTENTION_LAYERS, wide, strict=True)), shares_keys=size > key_heads
    )


def _sum_gradient(parameter: Tensor, rows: range, count: int, options: dict[str, Any]) -> None:
    """Sums the gradient of a parameter over the ranks that hold copies of it.

    Each copy serves only that rank's heads. `parameter` is `rows` of a tensor with `count` rows.
    """

    def summed(grad: Tensor) -> Tensor:
        whole = grad.new_zeros((count, *grad.shape[1:]))
        whole[rows.start : rows.stop] = grad
        total: Tensor = st.dist.matmul_all_reduce(grad.new_ones(1, 1), whole.view(1, -1), **options)
        return total.view_as(whole)[rows.start : rows.stop]

    # torch adds a hook only while requires_grad is set. The hook stays, in case training starts.
    was_trained = parameter.requires_grad
    parameter.requires_grad_(True).register_hook(summed)
    parameter.requires_grad_(was_trained)


def _apply(cut: Cut, inputs: list[range], options: dict[str, Any]) -> None:
    """`inputs` tells which inputs of the last projection each rank computes."""
    block, last = cut.block, cut.last
    for name, features in cut.features.items():
        whole = getattr(block, name)
        if name == last:
            setattr(block, name, GatheredLinear(whole, inputs, **options))
            continue
        shard = ColumnParallelLinear(whole, features=features, **options)
        setattr(block, name, shard)
        if cut.shares_keys and name in (_KEYS, _VALUES):
            for parameter in shard.parameters():
                _sum_gradient(parameter, features, whole.out_features, shard.options)
    for name, value in cut.attributes.items():
        setattr(block, name, value)
    if last == _OUTPUT:
        for name, norm in block.named_parameters():
            if name.partition(".")[0] not in cut.features:
                _sum_gradient(norm, range(len(norm)), len(norm), getattr(block, last).options)


def _find_cuts(model: nn.Module, rank: int, size: int) -> list[Cut]:
    cuts = []
    for projections, cut in ((ATTENTION_LAYERS, _cut_attention), (MLP_LAYERS, _cut_mlp)):
        blocks = [
            (name or "model", module)
            for name, module in model.named_modules()
            if all(hasattr(module, projection) for projection in projections)
        ]
        # Where heads do not divide evenly, the ranks take turns to hold the larger part.
        cuts += [cut(*block, (rank + turn) % size, size) for turn, block in enumerate(blocks)]
    if not cuts:
        raise ValueError(
            f"model has no block with {', '.join(ATTENTION_LAYERS)} or {', '.join(MLP_LAYERS)}"
        )
    return cuts


def shard_llama(
    model: _Model,
    group: Any = None,
    *,
    wire_dtype: object = "float32",
    timeout: float = 300,
    example_inputs: Mapping[str, Any] | None = None,
) -> _Model:
    """Keep only this rank's part of every attention and MLP projection, in place.

    Every rank starts from the same model, passes it the same input, and gets the same output.
    After `accelerate`, that has the bits of the whole model. `wire_dtype` is for the gradients.

    Blocks are found by the names that Llama, Mistral and Qwen give their projections, and are run
    on a few tokens to check that their heads or channels are independent. If one cannot be split,
    nothing is changed. `example_inputs` are keyword arguments for that run of `model`. They are
    needed only outside transformers, for blocks that take more than the hidden states.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    rank, size = st.dist.rank_and_size(group)
    by_rank = [_find_cuts(model, each, size) for each in range(size)]
    if size > 1:
        # All ranks check the same rank's part, so that they all reach the same verdict.
        check_cuts(model, by_rank[-1], example_inputs)
    options = {"group": group, "wire_dtype": wire_dtype, "timeout": timeout}
    for cuts in zip(*by_rank, strict=True):
        _apply(cuts[rank], [cut.features[cut.last] for cut in cuts], options)
    return model
