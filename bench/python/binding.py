"""libspanstep.so on PyTorch tensors, for the benchmarks."""

import ctypes
import json
from typing import Any, Self

import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
Extents = ctypes.c_int64 * 3


class CView(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", Extents),
        ("strides", Extents),
    )


def address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def to_c(value: object) -> object:
    """Tensors become views and dicts become JSON; ctypes objects stay as they are."""
    match value:
        case torch.Tensor():
            sides, steps = Extents(*value.shape), Extents(*value.stride())
            dtype = DTYPES.index(value.dtype)
            return ctypes.pointer(CView(value.data_ptr(), dtype, value.dim(), sides, steps))
        case dict():
            return json.dumps(value).encode()
        case str():
            return value.encode()
        case int():
            return ctypes.c_int64(value)
        case float():
            return ctypes.c_double(value)
    return value


class Handle:
    """One object of the C interface: `handle("step", ...)` calls spanstep_KIND_step."""

    def __init__(self, library: ctypes.CDLL, kind: str, **options: Any) -> None:
        self.library, self.kind = library, kind
        self.pointer = ctypes.c_void_p()
        library.spanstep_last_error.restype = ctypes.c_char_p
        self.invoke("create", options, ctypes.pointer(self.pointer))

    def invoke(self, name: str, *arguments: object) -> None:
        if self.library[f"spanstep_{self.kind}_{name}"](*map(to_c, arguments)) != 0:
            raise RuntimeError(self.library.spanstep_last_error().decode())

    def __call__(self, name: str, *arguments: object) -> None:
        self.invoke(name, self.pointer, *arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.library[f"spanstep_{self.kind}_destroy"](self.pointer)
