"""slantile in PyTorch. Importing this package registers `torch.ops.slantile.*`."""

from slantile.torch import ops
from slantile.torch.layers import Linear, accelerate

__all__ = ["Linear", "accelerate", "ops"]
