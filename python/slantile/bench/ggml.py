"""ggml's 4-bit product through ctypes, from the libraries that llama-cpp-python builds.

Installing that package from source builds them for this processor. The weights go to ggml's
repacking buffer, as llama.cpp puts them.
"""

import contextlib
import ctypes
import importlib.util
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

import slantile as st
from slantile.bench.data import Array

_F32 = 0
# By our format: ggml's name and number for the type that holds the same values.
TYPES = {"int4": ("Q4_0", 2), "mxfp4": ("MXFP4", 39)}
_CONTEXT_BYTES = 2**20  # for descriptions of tensors, not their data


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# name, without "ggml_": (result, arguments...)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_message: None)


def blocks_of(wq: st.Quantized) -> Array:
    """The same weights as ggml's blocks: a scale, then element i and element i + 16 in byte i."""
    rows = wq.shape[0]
    first, second = np.moveaxis(wq.codes.reshape(rows, -1, 2, 8), 2, 0)
    codes = np.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], axis=-1)
    codes = codes.reshape(rows, -1, 16)
    if wq.format == "mxfp4":
        return np.concatenate([wq.scales[..., None], codes], axis=-1)
    scales = wq.scales.astype(np.float16).view(np.uint8).reshape(rows, 1, 2)
    return np.concatenate([np.broadcast_to(scales, (*codes.shape[:2], 2)), codes ^ 0x88], axis=-1)


class Ggml:
    def __init__(self, threads: int) -> None:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or not package.submodule_search_locations:
            raise ModuleNotFoundError(name="llama-cpp-python")
        folder = Path(next(iter(package.submodule_search_locations)), "lib")
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = self._library["ggml_" + name]
            function.restype, function.argtypes = result, arguments
            setattr(self._library, name, function)
        ggml = self._library
        ggml.log_set(_SILENCE, None)
        self.version: str = ggml.version().decode()
        self._backend = ggml.backend_cpu_init()
        ggml.backend_cpu_set_n_threads(self._backend, threads)
        self._repacking = self._find_repacking_buffer()

    def _find_repacking_buffer(self) -> int:
        ggml = self._library
        registry = ggml.backend_cpu_reg()
        address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        list_kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        for kind in list_kinds(ggml.backend_reg_dev_get(registry, 0)):
            if not kind:
                break
            if ggml.backend_buft_name(kind) == b"CPU_REPACK":
                return int(kind)
        raise ValueError("this ggml was built without repacking; reinstall llama-cpp-python")

    def matmul(self, x: Array, blocks: Array, format: str) -> Callable[[], Array]:
        """A call that multiplies float32 `x` by its own copy of the weights, into one buffer.

        ggml takes no quantised activations: each call rounds `x` to 8 bits itself.
        """
        ggml = self._library
        (m, k), n = x.shape, len(blocks)
        owned = contextlib.ExitStack()

        def new_context() -> int:
            context: int = ggml.init(_InitParams(_CONTEXT_BYTES, None, True))
            owned.callback(ggml.free, context)
            return context

        def allocate(context: int, kind: int, tensor: int, values: Array) -> None:
            buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, kind)
            if not buffer:
                raise MemoryError
            owned.callback(ggml.backend_buffer_free, buffer)
            ggml.backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)

        of_weights, of_graph = new_context(), new_context()
        weights = ggml.new_tensor_2d(of_weights, TYPES[format][1], k, n)
        allocate(of_weights, self._repacking, weights, np.ascontiguousarray(blocks))
        activations = ggml.new_tensor_2d(of_graph, _F32, k, m)
        product = ggml.mul_mat(of_graph, weights, activations)
        graph = ggml.new_graph(of_graph)
        ggml.build_forward_expand(graph, product)
        allocate(of_graph, ggml.backend_cpu_buffer_type(), activations, np.ascontiguousarray(x))
        out = np.ctypeslib.as_array((ctypes.c_float * n * m).from_address(ggml.get_data(product)))

        def run() -> Array:
            ggml.backend_graph_compute(self._backend, graph)
            return out

        weakref.finalize(run, owned.close)
        return run
