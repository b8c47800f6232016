"""The quantised embedding, for inference on the CPU."""

import torch
from torch import Tensor

from slantile._quant import PackedQuantized
from slantile.torch import ops, quant_ops
from slantile.torch.quant_linear import PackedModule


def untransformed(rows: Tensor, p1: Tensor, p2: Tensor) -> Tensor:
    """p1.T @ (w @ p2.T) in float32, for each row w seen as a matrix. This undoes the folding."""
    right = ops.matmul(rows.view(-1, len(p2)), p2.float().T)
    result: Tensor = ops.matmul(p1.float().T, right.view(-1, len(p1), len(p2)))
    return result.view(rows.shape)


class QuantEmbedding(PackedModule):
    """A table whose rows are folded as a layer's weights are, so that a head can share it.

    A lookup gives `untransformed(row) * scale`, in the type of the empty buffer `like`.
    """

    p1: Tensor
    p2: Tensor
    scale: Tensor
    like: Tensor

    def __init__(
        self, weight: PackedQuantized, p1: Tensor, p2: Tensor, scale: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(weight)
        self.num_embeddings, self.embedding_dim = weight.shape
        for name, tensor in (("p1", p1), ("p2", p2), ("scale", scale)):
            self.register_buffer(name, tensor.float())
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        shape = [self.num_embeddings, self.embedding_dim]
        rows = quant_ops.dequantize_rows(
            self.weight_codes, self.weight_scales, self.weight_format, shape, input.reshape(-1)
        )
        rows = untransformed(rows, self.p1, self.p2) * self.scale
        return rows.view(*input.shape, self.embedding_dim).to(self.like.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, weight_format={self.weight_format!r}"
