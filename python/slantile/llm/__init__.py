"""Runs a whole language model in C++, without PyTorch."""

from slantile._core import KvCache
from slantile.llm.model import Model, load

__all__ = ["KvCache", "Model", "load"]
