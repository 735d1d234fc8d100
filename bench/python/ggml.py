"""Just enough of ggml, through its shared libraries, to time it."""

import ctypes
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch

F32 = 0
TYPES = {"F16": 1, "Q4_0": 2, "Q8_0": 8}


class Arena(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("lazy", ctypes.c_bool))


def find(folder: Path | None) -> Path | None:
    """`folder`, or else that of the native build which llama-cpp-python installs."""
    if folder is not None:
        if not (folder / "libggml-cpu.so").exists():
            raise SystemExit(f"error: there is no libggml-cpu.so in {folder}")
        return folder
    package = importlib.util.find_spec("llama_cpp")
    return Path(package.origin).parent / "lib" if package and package.origin else None


class Ggml:
    """A context: `ggml("op", ...)` calls ggml_op(context, ...) and gives the pointer it returns."""

    def __init__(self, folder: Path, megabytes: int) -> None:
        self.base = ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self.cpu = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.base.ggml_init.restype = self.base.ggml_get_data.restype = ctypes.c_void_p
        self.context = ctypes.c_void_p(self.base.ggml_init(Arena(megabytes << 20, None, False)))

    def __call__(self, name: str, *arguments: object) -> ctypes.c_void_p:
        function = self.base[f"ggml_{name}"]
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(self.context, *arguments))

    def empty(self, kind: int, shape: torch.Size) -> ctypes.c_void_p:
        return self("new_tensor", kind, len(shape), (ctypes.c_int64 * len(shape))(*reversed(shape)))

    def quantized(self, kind: str, values: torch.Tensor) -> ctypes.c_void_p:
        result = self.empty(TYPES[kind], values.shape)
        ends = map(ctypes.c_void_p, (values.data_ptr(), self.base.ggml_get_data(result)))
        rows = map(ctypes.c_int64, (0, values.shape[:-1].numel(), values.shape[-1]))
        self.base.ggml_quantize_chunk(TYPES[kind], *ends, *rows, None)
        return result

    def tensor(self, values: torch.Tensor) -> ctypes.c_void_p:
        result = self.empty(F32, values.shape)
        ctypes.memmove(self.base.ggml_get_data(result), values.data_ptr(), values.nbytes)
        return result

    def runner(self, results: list[ctypes.c_void_p], threads: int) -> Callable[[], object]:
        graph = self("new_graph")
        for result in results:
            self.base.ggml_build_forward_expand(graph, result)
        return lambda: self.cpu.ggml_graph_compute_with_ctx(self.context, graph, threads)
