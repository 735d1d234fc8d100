"""The caller's arrays, taken without a copy; and objects of the C interface."""

import os
import threading
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core

Array = Any  # Any on the CPU that has DLPack or the buffer protocol.
Floats = npt.NDArray[np.floating[Any]]
Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def readable(array: Array, role: str, *, writable: bool = False) -> _core.Buffer:
    is_bf16 = isinstance(array, np.ndarray) and array.dtype.name == "bfloat16"
    try:
        # DLPack's first version has no flag for it, and JAX exports that one.
        if writable and hasattr(array, "block_until_ready"):
            raise ValueError("it is read-only")
        return _core.Buffer(array.view(np.uint16) if is_bf16 else array, writable, is_bf16)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{role}: {error}") from None


def writable(array: Array, role: str) -> _core.Buffer:
    return readable(array, role, writable=True)


def array_like(buffer: _core.Buffer) -> Floats:
    """A new one with that shape and order of axes, in float64 if it is, and else in float32."""
    order = sorted(range(len(buffer.shape)), key=lambda axis: -abs(buffer.strides[axis]))
    dense: Floats = np.empty(
        [buffer.shape[axis] for axis in order], np.float64 if buffer.dtype == 3 else np.float32
    )
    return dense.transpose([order.index(axis) for axis in range(len(order))])


class Object:
    """Calls work without the GIL, so threads that share an object wait for each other."""

    def __init__(self, kind: str, handle: object) -> None:
        self._kind, self._handle, self._lock = kind, handle, threading.RLock()

    def _call(self, name: str, *arguments: object) -> list[Any]:
        with self._lock:
            results: list[Any] = getattr(_core, f"{self._kind}_{name}")(self._handle, *arguments)
        return results
