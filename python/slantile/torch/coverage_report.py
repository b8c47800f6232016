"""Reports which of a model's arithmetic runs on slantile, and what is left to PyTorch."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from slantile.torch.dispatch import OperatorMode

# These operators move, select or compare numbers, or round one exact result for each element.
# Every other operator that touches a floating-point tensor is assumed to vary.
_EXACT = frozenset(
    """
    add sub rsub mul div neg abs sign relu clamp clamp_min clamp_max maximum minimum where
    eq ne lt le gt ge isnan isinf logical_not masked_fill tril triu floor ceil round trunc
    _to_copy copy clone _unsafe_view _local_scalar_dense lift_fresh lift_fresh_copy equal
    cat stack repeat flip roll constant_pad_nd embedding index index_select gather scatter
    index_copy index_fill masked_scatter slice_scatter select_scatter nonzero unsafe_split
    empty empty_like empty_strided new_empty zeros zeros_like new_zeros zero ones ones_like new_ones
    full full_like new_full fill scalar_tensor eye
    """.split()  # noqa: SIM905
)
_MODULES_SHOWN = 2


@dataclasses.dataclass(frozen=True)
class Coverage:
    """What one run of a model did."""

    ours: int  # multiply-adds on slantile
    total: int
    # The operators whose bits may vary, each with the names of the modules that called it.
    left: dict[str, tuple[str, ...]]

    @property
    def share(self) -> float:
        """The share of the multiply-adds that ran on slantile, or 0 if there were none."""
        return self.ours / self.total if self.total else 0.0

    def __repr__(self) -> str:
        lines = [f"{self.share:.1%} of {self.total:,} multiply-adds ran on slantile."]
        if not self.left:
            return f"{lines[0]}\nNo operator whose bits may vary is left."
        table = [("Left to PyTorch", "Modules")]
        for name, modules in self.left.items():
            more = len(modules) - _MODULES_SHOWN
            shown = ", ".join(modules[:_MODULES_SHOWN])
            table.append((name, f"{shown} and {more} more" if more > 0 else shown))
        width = max(len(name) for name, _ in table)
        return "\n".join(lines + [f"{name:{width}}  {modules}" for name, modules in table])


def _multiply_adds(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Masks are ignored, for both libraries."""
    name = func.overloadpacket.__name__
    if name in ("matmul", "masked_bmm", "grouped_matmul", "_grouped_mm", "dot", "mv"):
        return int(result.numel() * args[0].shape[-1])
    if name in ("quant_matmul", "grouped_quant_matmul"):
        return int(result.numel() * args[5][1])
    if name == "flat_quant":
        return int(args[0].numel() * sum(len(p) for p in args[1:3] if p is not None))
    if name == "attention" or name.startswith("_scaled_dot_product"):
        q, k, v = args[:3]
        return int(q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1]))
    count = flop_registry.get(func.overloadpacket)
    return 0 if count is None else int(count(*args, **kwargs, out_val=result)) // 2


def _is_exact(func: Any, args: Any, kwargs: Any, result: Any) -> bool:
    name = func.overloadpacket.__name__.removesuffix("_")
    if name in ("add", "sub", "rsub"):  # A factor is fused in some elements, and not in others.
        return bool(kwargs.get("alpha", 1) == 1 and tuple(args[2:]) in ((), (1,)))
    if name == "pow":  # PyTorch multiplies for these exponents.
        return isinstance(args[1], int | float) and args[1] in (2, 3)
    if name == "sort":
        return bool(kwargs.get("stable"))
    if name == "index_put":
        return not any(args[3:])  # It does not accumulate.
    if name == "scatter":
        return "reduce" not in kwargs
    if name in ("arange", "cumsum"):  # Models count positions with these.
        counted = args[0] if name == "cumsum" else result
        return bool(torch.equal(counted, counted.round()) and (result.abs() < 2**24).all())
    return name in _EXACT or func.is_view


class _Recorder(OperatorMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ours = self.total = 0
        self.left: dict[str, dict[str, None]] = {}
        self.running: list[str] = [type(model).__name__]
        # No checkpoint holds these tables: PyTorch computed them on this machine.
        self.tables = {
            id(buffer): name
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name in module._non_persistent_buffers_set
            and buffer.is_floating_point()
            and buffer.numel() > 1
        }

    def _leave(self, name: str) -> None:
        self.left.setdefault(name, {})[self.running[-1]] = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # In inference mode, composite operators arrive whole.
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs)

        count = _multiply_adds(func, args, kwargs, result)
        self.total += count
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        for tensor in tensors:
            if id(tensor) in self.tables:
                self._leave(f"buffer {self.tables[id(tensor)]}")
        if func.namespace == "slantile":
            self.ours += count
        elif any(x.is_floating_point() or x.is_complex() for x in tensors):
            is_complex = any(x.is_complex() for x in tensors) and not func.is_view
            if is_complex or not _is_exact(func, args, kwargs, result):
                self._leave(f"{func.namespace}.{func.overloadpacket.__name__}")
        return result


def coverage(model: nn.Module, /, *args: Any, **kwargs: Any) -> Coverage:
    """Run `model(*args, **kwargs)` once, without gradients, and report what ran on slantile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    recorder = _Recorder(model)
    names = {module: name for name, module in model.named_modules() if name}

    def enter(module: nn.Module, *_: object) -> None:
        recorder.running.append(names[module])

    def leave(*_: object) -> None:
        recorder.running.pop()

    with contextlib.ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        with torch.no_grad(), recorder:
            model(*args, **kwargs)
    left = {name: tuple(modules) for name, modules in recorder.left.items()}
    return Coverage(recorder.ours, recorder.total, left)
