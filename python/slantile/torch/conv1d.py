"""GPT-2's linear layer. It has a module of its own because it imports transformers."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D as StockConv1D

from slantile.torch.layers import affine

__all__ = ["Conv1D", "StockConv1D"]


class Conv1D(StockConv1D):  # type: ignore[misc]
    """`transformers.Conv1D`, whose weight is [in, out], through `slantile.matmul`."""

    def forward(self, x: Tensor) -> Tensor:
        result = affine(x, self, False)
        return super().forward(x) if result is None else result
