"""The quantised experts of a mixture, for inference on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slantile import _core
from slantile._quant import PackedExperts, PackedQuantized, Quantized
from slantile.torch import quant_ops
from slantile.torch.quant_linear import FlatQuantLayer, without_derivatives
from slantile.torch.routing import add_choices, sort_choices


class GroupedQuantLinear(FlatQuantLayer):
    """One projection of all the experts. They share the input's transform and a weight format."""

    def __init__(
        self,
        weights: Sequence[Quantized | PackedQuantized],
        p1: Tensor,
        p2: Tensor,
        *,
        format: str,
        clip_ratio: float = 1.0,
        dst_max: float = 0.0,
    ) -> None:
        if not isinstance(weights, PackedExperts):
            each = [_core.pack(w) if isinstance(w, Quantized) else w for w in weights]
            codes = torch.stack([torch.as_tensor(w.codes) for w in each])
            scales = torch.stack([torch.as_tensor(w.scales) for w in each])
            weights = PackedExperts(codes, scales, each[0].format, each[0].shape)
        super().__init__(weights, p1, p2, None, format, clip_ratio, dst_max)
        self.experts = len(weights)
        # With no tokens the operators only check their arguments, which reports mistakes now.
        _core.quant_matmul(self.quantize(p1.new_empty((0, self.in_features))), weights[0])

    def forward(
        self,
        input: Tensor,
        group_sizes: Tensor,
        picks: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The next group_sizes[e] rows of input[picks], or of `input`, go to expert e."""
        tokens = self.quantize(input)
        result = quant_ops.grouped_quant_matmul(
            tokens.codes,
            tokens.scales,
            self.weight_codes,
            self.weight_scales,
            self.format,
            [self.out_features, self.in_features],
            self.weight_format,
            group_sizes,
            picks,
            out_dtype or input.dtype,
        )
        return without_derivatives(result, input)


class QuantExperts(nn.Module):
    """Stands in for transformers' experts. A token is quantised once for all its experts."""

    def __init__(self, gate_up_proj: Any, down_proj: Any, act_fn: nn.Module) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.act_fn = gate_up_proj, down_proj, act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        order, sizes = sort_choices(top_k_index, self.down_proj.experts)
        picks = order // top_k_index.shape[1]
        gate, up = self.gate_up_proj(hidden_states, sizes, picks).chunk(2, 1)
        rows = self.down_proj(self.act_fn(gate) * up, sizes, out_dtype=torch.float32)
        return add_choices(rows, order, top_k_weights).to(hidden_states.dtype)
