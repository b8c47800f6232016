"""Linear layers whose weights are split among the ranks of a group.

Each collective, forward or backward, is fused with the product next to it. With sequence
parallelism, the activations between a row-parallel and a column-parallel layer are split too, along
their first axis.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

import slantile as st

_Gradients = tuple[Tensor | None, ...]


def share_of(count: int, rank: int, size: int) -> range:
    """A rank's part of range(count), as numpy.array_split cuts it."""
    each, spare = divmod(count, size)
    return range(rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare))


def _parameter_gradients(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> _Gradients:
    """The gradients of the weight and the bias. `grad` and `x` hold the rows of all ranks."""
    grad_weight = grad_bias = None
    if ctx.needs_input_grad[1]:
        grad_weight = st.matmul(grad.T, x, out_dtype=weight.dtype)
    if ctx.needs_input_grad[2]:
        grad_bias = st.matmul(grad.new_ones(len(grad)), grad, out_dtype=torch.float32)
    return grad_weight, grad_bias


class _ColumnProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "_Shard", keeps_input: bool
    ) -> Any:
        ctx.layer, ctx.own_rows = layer, len(x)
        if not layer.sequence_parallel:
            y = st.matmul(x, weight.T, bias=bias)
        elif keeps_input:
            y, x = st.dist.all_gather_matmul(
                x, weight.T, bias=bias, return_gathered=True, **layer.options
            )
        else:
            y = st.dist.all_gather_matmul(x, weight.T, bias=bias, **layer.options)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        x, weight = ctx.saved_tensors
        options = ctx.layer.options | {"wire_dtype": ctx.layer.wire_dtype}
        grad_x = None
        if ctx.needs_input_grad[0] and ctx.layer.sequence_parallel:
            grad_x = st.dist.matmul_reduce_scatter(grad, weight, rows=ctx.own_rows, **options)
        elif ctx.needs_input_grad[0]:
            grad_x = st.dist.matmul_all_reduce(grad, weight, **options)
        return grad_x, *_parameter_gradients(ctx, grad, x, weight), None, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "_Shard", rows: int | None
    ) -> Any:
        ctx.layer = layer
        ctx.save_for_backward(x, weight)
        options: dict[str, Any] = layer.options | {"bias": bias, "wire_dtype": layer.wire_dtype}
        if layer.sequence_parallel:
            return st.dist.matmul_reduce_scatter(x, weight.T, rows=rows, **options)
        return st.dist.matmul_all_reduce(x, weight.T, **options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        x, weight = ctx.saved_tensors
        grad_x = None
        if ctx.layer.sequence_parallel:
            grad_x, grad = st.dist.all_gather_matmul(
                grad, weight, return_gathered=True, **ctx.layer.options
            )
        elif ctx.needs_input_grad[0]:
            grad_x = st.matmul(grad, weight)
        return grad_x, *_parameter_gradients(ctx, grad, x, weight), None, None


def _gather_columns(own: Tensor, columns: Sequence[range], options: dict[str, Any]) -> Tensor:
    """Puts the ranks' matrices side by side. Rank r's holds `columns[r]` of the result."""
    rows = len(own)
    # The operator gathers rows, so each rank's values travel in order as one row for each column.
    sent = own.detach().reshape(own.shape[1], rows)
    _, gathered = st.dist.all_gather_matmul(
        sent, sent.new_empty(rows, 0), return_gathered=True, **options
    )
    whole = own.new_empty(rows, len(gathered))
    for place, part in zip(columns, gathered.split(list(map(len, columns))), strict=True):
        whole[:, place.start : place.stop] = part.view(rows, len(place))
    return whole


class _GatheredProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "GatheredLinear"
    ) -> Any:
        ctx.layer = layer
        x = _gather_columns(x, layer.inputs, layer.options)
        ctx.save_for_backward(x, weight)
        own = st.matmul(x, weight.T, bias=bias)
        return _gather_columns(own, layer.outputs, layer.options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        grad = grad[:, layer.features.start : layer.features.stop]
        grad_x = None
        if ctx.needs_input_grad[0]:
            options = layer.options | {"wire_dtype": layer.wire_dtype}
            # The operator scatters blocks of rows in rank order, which need not be the inputs'.
            blocks = torch.cat([weight.T[each.start : each.stop] for each in layer.inputs])
            rows = len(layer.inputs[layer.rank])
            grad_x = st.dist.matmul_reduce_scatter(blocks, grad.T, rows=rows, **options).T
        return grad_x, *_parameter_gradients(ctx, grad, x, weight), None


class _Shard(nn.Module):
    _axis: int  # The axis of the weight [out, in] that is split.

    def __init__(
        self,
        linear: nn.Linear,
        group: Any = None,
        *,
        sequence_parallel: bool = False,
        features: range | None = None,
        wire_dtype: object = "float32",
        timeout: float = 300,
    ) -> None:
        """Copies this rank's part of `linear`, which must be the same on every rank.

        `features` names that part; by default they are split as numpy.array_split does.
        """
        super().__init__()
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is of type {type(linear).__name__}; expected torch.nn.Linear")
        self.rank, self.size = st.dist.rank_and_size(group)
        count = linear.weight.shape[self._axis]
        if features is None:
            features = share_of(count, self.rank, self.size)
        if not (features.step == 1 and 0 <= features.start <= features.stop <= count):
            raise ValueError(f"features is {features}; expected a run within range({count})")
        self.features = features
        self.sequence_parallel = sequence_parallel
        self.wire_dtype = wire_dtype
        self.options: dict[str, Any] = {"group": group, "timeout": timeout}

        def part_of(whole: Tensor, axis: int) -> nn.Parameter:
            part = whole.detach()
            if axis < whole.ndim:  # A row-parallel layer's bias stays whole.
                part = part.narrow(axis, features.start, len(features))
            copy = part.clone(memory_format=torch.contiguous_format)
            return nn.Parameter(copy, whole.requires_grad)

        self.weight = part_of(linear.weight, self._axis)
        self.bias = None if linear.bias is None else part_of(linear.bias, self._axis)
        self.out_features, self.in_features = self.weight.shape
        self.train(linear.training)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input as rows, the weight and the bias. Autocast converts the first two."""
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        if not torch.is_autocast_enabled(x.device.type):
            return rows, self.weight, self.bias
        dtype = torch.get_autocast_dtype(x.device.type)
        return rows.to(dtype), self.weight.to(dtype), self.bias

    def _shaped_like(self, y: Tensor, x: Tensor) -> Tensor:
        if not self.sequence_parallel:
            return y.view(*x.shape[:-1], self.out_features)
        between = x.shape[1:-1]
        return y.view(len(y) // max(math.prod(between), 1), *between, self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, rank={self.rank} of {self.size}, "
            f"sequence_parallel={self.sequence_parallel}"
        )


class ColumnParallelLinear(_Shard):
    """Holds some of a layer's output features, and returns those.

    Every rank passes the same input; with `sequence_parallel`, its own part of the first axis.
    """

    _axis = 0

    def forward(self, x: Tensor) -> Tensor:
        keeps_input = torch.is_grad_enabled() and self.weight.requires_grad
        y = _ColumnProduct.apply(*self._operands(x), self, keeps_input)
        return self._shaped_like(y, x)


class RowParallelLinear(_Shard):
    """Holds some of a layer's input features, and is passed those.

    Every rank gets the whole output; with `sequence_parallel`, its own part of the first axis.
    """

    _axis = 1

    def forward(self, x: Tensor) -> Tensor:
        rows = None
        if self.sequence_parallel and x.ndim > 2:
            rows = len(share_of(len(x), self.rank, self.size)) * math.prod(x.shape[1:-1])
        y = _RowProduct.apply(*self._operands(x), self, rows)
        return self._shaped_like(y, x)


class GatheredLinear(_Shard):
    """Is passed some input features and returns the whole output, with the whole layer's bits.

    It gathers the inputs, multiplies them by its share of the output features, and gathers those,
    so no sum crosses ranks. Rank r passes the features `inputs[r]`.
    """

    _axis = 0

    def __init__(self, linear: nn.Linear, inputs: Sequence[range], **options: Any) -> None:
        super().__init__(linear, **options)
        self.inputs = inputs
        self.outputs = [share_of(linear.out_features, rank, self.size) for rank in range(self.size)]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _GatheredProduct.apply(*self._operands(x), self)
        return y.view(*x.shape[:-1], y.shape[1])
