"""Runs a whole language model in C++, without PyTorch."""

from slantile._core import KvCache
from slantile.llm.model import Model, load
from slantile.llm.sequence import Logprob, Reply
from slantile.llm.session import Session
from slantile.llm.tokenizer import Tokenizer

__all__ = ["KvCache", "Logprob", "Model", "Reply", "Session", "Tokenizer", "load"]
