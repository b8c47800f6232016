"""ggml's 4-bit products through ctypes, from the libraries that llama-cpp-python builds.

Installing that package from source builds them for this processor.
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

from slantile.bench.data import Array

_F32 = 0
# These are the values of `enum ggml_type`, by the name that ggml's functions use.
_TYPE_IDS = {"q4_0": 2, "q4_K": 12, "iq4_xs": 23, "mxfp4": 39}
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
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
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
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
_SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_message: None)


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

    def quantize(self, weights: Array, type_name: str) -> tuple[Array, Array]:
        """Returns ggml's blocks for float32 `weights`, and the values that the blocks hold."""
        ggml, type_id = self._library, _TYPE_IDS[type_name]
        values = np.array(weights, np.float32, order="C")
        blocks = np.empty((len(values), ggml.row_size(type_id, values.shape[1])), np.uint8)
        ggml.quantize_chunk(type_id, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, None)
        ggml[f"dequantize_row_{type_name}"](
            c_void_p(blocks.ctypes.data), c_void_p(values.ctypes.data), c_int64(values.size)
        )
        return blocks, values

    def matmul(
        self, x: Array, blocks: Array, type_name: str, *, repack: bool
    ) -> Callable[[], Array] | None:
        """Returns a call that multiplies float32 `x` by its own copy of the weights.

        Each call quantises `x` to 8 bits, since ggml takes no quantised activations. With `repack`
        the weights are interleaved first, as by llama.cpp's option of that name. The result is None
        if ggml cannot repack this type on this processor.
        """
        ggml = self._library
        (m, k), n = x.shape, len(blocks)
        owned = contextlib.ExitStack()

        def new_context() -> int:
            context: int = ggml.init(_InitParams(_CONTEXT_BYTES, None, True))
            owned.callback(ggml.free, context)
            return context

        def allocate(context: int, kind: int) -> None:
            buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, kind)
            if not buffer:
                raise MemoryError
            owned.callback(ggml.backend_buffer_free, buffer)

        plain = ggml.backend_cpu_buffer_type()
        weight_context, graph_context = new_context(), new_context()
        weights = ggml.new_tensor_2d(weight_context, _TYPE_IDS[type_name], k, n)
        allocate(weight_context, self._repacking if repack else plain)
        activations = ggml.new_tensor_2d(graph_context, _F32, k, m)
        product = ggml.mul_mat(graph_context, weights, activations)
        if not ggml.backend_supports_op(self._backend, product):
            owned.close()
            return None
        graph = ggml.new_graph(graph_context)
        ggml.build_forward_expand(graph, product)
        allocate(graph_context, plain)
        for tensor, values in ((weights, blocks), (activations, x)):
            dense = np.ascontiguousarray(values)
            ggml.backend_tensor_set(tensor, dense.ctypes.data, 0, dense.nbytes)
        out = np.ctypeslib.as_array((ctypes.c_float * n * m).from_address(ggml.get_data(product)))

        def run() -> Array:
            ggml.backend_graph_compute(self._backend, graph)
            return out

        weakref.finalize(run, owned.close)
        return run
