"""Tests whether the blocks of a model can be split among ranks, by running them.

A block's attribute names do not say what its `forward` does between the projections. It may mix
heads or channels, or count on their number. So the blocks run twice, whole and as one rank would
hold them, with stand-ins for the projections that return the same random values both times. What
reaches the last projection in the second run must be that rank's part of what reached it in the
first. The check reads no projection's weights and sends no messages.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from slantile._architectures import ATTENTION_LAYERS

_TOKENS = 3


@dataclasses.dataclass
class Cut:
    """What a rank keeps of one attention or MLP block."""

    name: str
    block: Any
    # For each projection, its outputs that are kept; for the last one, the inputs that it passes.
    features: dict[str, range]
    shares_keys: bool = False  # Other ranks hold the same key and value head.

    @property
    def last(self) -> str:
        return list(self.features)[-1]

    @property
    def attributes(self) -> dict[str, Any]:
        """The block's attributes that change with its projections."""
        if tuple(self.features) != ATTENTION_LAYERS:
            return {}
        queries, keys, *_ = self.features.values()
        return {"num_key_value_groups": len(queries) // len(keys)}


# For each call of a stand-in, its block and, if it is the last projection, its input.
_Calls = list[tuple[Cut, Tensor | None]]


class _StandIn(nn.Module):
    def __init__(self, cut: Cut, name: str, is_split: bool, calls: _Calls) -> None:
        super().__init__()
        linear, kept = getattr(cut.block, name), cut.features[name]
        self.cut, self.calls, self.is_last = cut, calls, name == cut.last
        self.width = linear.out_features
        # The whole run records only the part that the split run is compared with.
        part, everything = slice(kept.start, kept.stop), slice(None)
        self.recorded = everything if is_split else part
        self.returned = part if is_split and not self.is_last else everything
        # Some models read the type or the device of a projection's weight.
        self.weight = linear.weight.detach()

    def forward(self, x: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(len(self.calls))
        self.calls.append((self.cut, x[..., self.recorded].clone() if self.is_last else None))
        values = torch.randn((*x.shape[:-1], self.width), generator=generator, device="cpu")
        # With the ramp, a statistic over a part of the channels differs from one over all of them.
        values *= torch.linspace(0.5, 2, self.width, device="cpu")
        return values[..., self.returned].to(x).contiguous()


@contextlib.contextmanager
def _standing_in(model: nn.Module, cuts: Sequence[Cut], is_split: bool) -> Iterator[_Calls]:
    calls: _Calls = []
    changes: list[tuple[Any, str, Any]] = [(each, "training", False) for each in model.modules()]
    for cut in cuts:
        changes += [(cut.block, n, _StandIn(cut, n, is_split, calls)) for n in cut.features]
        if is_split:
            changes += [(cut.block, *attribute) for attribute in cut.attributes.items()]
    with contextlib.ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield calls


def _first_output(model: nn.Module, args: tuple[Tensor, ...], kwargs: Mapping[str, Any]) -> Tensor:
    """Runs the model. Ones take the place of tensors on the meta device, which have no values."""
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    ones = {
        name: torch.ones((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        for name, tensor in tensors
        if tensor.is_meta
    }
    output = torch.func.functional_call(model, ones, args, dict(kwargs))
    return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))


def _is_close(part: Tensor | None, whole: Tensor | None) -> bool:
    if part is None or whole is None:
        return part is whole
    tolerance = max(1e-4, 4 * torch.finfo(whole.dtype).eps)
    part, whole = part.float(), whole.float()
    return part.shape == whole.shape and bool((part - whole).norm() <= tolerance * whole.norm())


def _compare_runs(
    model: nn.Module,
    cuts: Sequence[Cut],
    examples: Sequence[tuple[tuple[Tensor, ...], Mapping[str, Any]]],
) -> set[str]:
    """Uses the first example that `model` accepts, and returns the names of the blocks that ran."""
    for args, kwargs in examples:
        with _standing_in(model, cuts, is_split=False) as whole:
            try:
                expected = _first_output(model, args, kwargs)
                break
            except Exception as error:  # The model's own code may raise anything.
                failure = error
    else:
        raise ValueError(
            f"{type(model).__name__} must run once to show that it can be split, but raised "
            f"{failure!r}; give shard_llama the model's keyword arguments as example_inputs"
        ) from failure

    with _standing_in(model, cuts, is_split=True) as split:
        try:
            output = _first_output(model, args, kwargs)
        except Exception as error:
            name = split[-1][0].name if split else "model"
            raise ValueError(
                f"{name} cannot be split: with a part of its heads or channels, the model raises "
                f"{error!r}"
            ) from error
    for (cut, of_whole), (_, of_split) in zip(whole, split, strict=False):
        if not _is_close(of_split, of_whole):
            raise ValueError(f"{cut.name} cannot be split: it mixes its heads or channels")
    if len(split) != len(whole) or not _is_close(output, expected):
        raise ValueError(f"{type(model).__name__} cannot be split: its output would change")
    return {cut.name for cut, _ in whole}


def _device_of(module: nn.Module) -> torch.device:
    weight = next(module.parameters())
    return torch.device("cpu") if weight.is_meta else weight.device


@torch.no_grad()
def check_cuts(
    model: nn.Module, cuts: Sequence[Cut], example_inputs: Mapping[str, Any] | None
) -> None:
    """Raises ValueError unless the split blocks compute their part of the whole ones' results."""
    checked: set[str] = set()
    if example_inputs is not None:
        checked = _compare_runs(model, cuts, [((), example_inputs)])
    elif outer := [each for each in model.modules() if hasattr(each, "dummy_inputs")]:
        # Every transformers model has a few tokens to run on.
        example: Any = outer[0].dummy_inputs
        inputs = {name: tensor.to(_device_of(outer[0])) for name, tensor in example.items()}
        checked = _compare_runs(outer[0], cuts, [((), inputs)])
    for cut in cuts:
        if cut.name not in checked:
            weight = getattr(cut.block, next(iter(cut.features))).weight
            x = torch.ones(_TOKENS, weight.shape[1], device=_device_of(cut.block)).to(weight.dtype)
            _compare_runs(cut.block, [cut], [((x[None],), {}), ((x,), {})])
