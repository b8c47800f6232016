"""slantile in PyTorch. Importing this package registers `torch.ops.slantile.*`."""

from slantile.torch import ops
from slantile.torch.layers import Linear, accelerate
from slantile.torch.llama import shard_llama
from slantile.torch.parallel import ColumnParallelLinear, RowParallelLinear

__all__ = [
    "ColumnParallelLinear",
    "Linear",
    "RowParallelLinear",
    "accelerate",
    "ops",
    "shard_llama",
]
