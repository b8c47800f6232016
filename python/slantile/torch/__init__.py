"""slantile in PyTorch. Importing this package registers `torch.ops.slantile.*`."""

from slantile._quant import flat_factors
from slantile.torch import attention_ops, ops, quant_ops, rowwise_ops
from slantile.torch.coverage_report import Coverage, coverage
from slantile.torch.layers import Linear, accelerate
from slantile.torch.llama import shard_llama
from slantile.torch.parallel import ColumnParallelLinear, RowParallelLinear
from slantile.torch.quant_linear import FlatQuantLinear

__all__ = [
    "ColumnParallelLinear",
    "Coverage",
    "FlatQuantLinear",
    "Linear",
    "RowParallelLinear",
    "accelerate",
    "attention_ops",
    "coverage",
    "flat_factors",
    "ops",
    "quant_ops",
    "rowwise_ops",
    "shard_llama",
]
