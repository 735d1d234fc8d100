"""The caller's arrays, taken without a copy."""

import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core

Array = Any  # Any on the CPU that has DLPack or the buffer protocol.
Floats = npt.NDArray[np.floating[Any]]
Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

DTYPES = ("float32", "bfloat16", "float16", "float64")  # By their numbers in the C interface.
STATE_DTYPES = (*DTYPES, "int8")
# Their arrays are values, which may share memory with snapshots, but their exports do not say so.
IMMUTABLE = {"jax", "jaxlib", "mlx", "tensorflow"}
READ_ONLY_FLAG, COPY_FLAG = 1, 2  # DLPack's.


class Buffer(_core.Buffer):
    """Where an array's elements are now. That memory stays valid as long as this object does."""

    refusal: str | None = None  # Why it may not be written.
    source: Array = None  # The array, if it can move to other memory, as a tensor of PyTorch can.

    def is_current(self) -> bool:
        """Whether the array is known to be here still."""
        return self.source is None

    def will_change(self) -> None:
        """To be called before the library writes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return readable, (self.source, "a copied array")


class NumpyBuffer(Buffer):
    def __init__(self, array: npt.NDArray[Any]) -> None:
        self._given, self._view = weakref.ref(array), np.asarray(array).view()
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        # NumPy refuses to resize an array that has a weak reference, even with refcheck=False.
        self._owner, self._pin = owner, weakref.ref(owner)
        is_bf16 = array.dtype.kind == "V" and array.dtype.name == "bfloat16"
        super().__init__(self._view.view(np.uint16) if is_bf16 else self._view, is_bf16)
        self.refusal = None if array.flags.writeable else "it is read-only"

    def __reduce__(self) -> tuple[Any, ...]:
        """NumPy copies a view apart from its base, so this goes with the one the caller holds."""
        given, owner, view = self._given(), self._owner, self._view
        if given is not None or not owner.flags.forc:
            return readable, (view if given is None else given, "a copied array")
        offset = view.ctypes.data - owner.ctypes.data
        return _view_within, (owner, offset, view.shape, view.strides, view.dtype)


def _view_within(
    owner: npt.NDArray[Any], offset: int, shape: Sequence[int], strides: Sequence[int], dtype: Any
) -> Buffer:
    memory = owner.ravel(order="K").view(np.uint8)
    return NumpyBuffer(np.ndarray(shape, dtype, memory, offset, strides))


class TorchBuffer(Buffer):
    def __init__(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided or not tensor.is_cpu:
            raise TypeError(f"it is {tensor.layout} on {tensor.device}, not dense on the CPU")
        self.source, self._place = tensor, self._place_of(tensor)
        sides = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((side - 1) * stride for side, stride in sides)
        if tensor.numel() and last * tensor.element_size() >= tensor.untyped_storage().nbytes():
            raise ValueError("its storage has been freed or shrunk")
        # An export holds the tensor but not its storage, which `.data = ...` would free. Nor does
        # it tell of a lazy negation.
        super().__init__(tensor.detach().resolve_neg(), False)
        self.refusal = "it is a negated view" if tensor.is_neg() else None

    @staticmethod
    def _place_of(tensor: Any) -> tuple[object, ...]:
        size = tensor.untyped_storage().nbytes()
        return tensor.data_ptr(), size, tensor.dtype, tensor.shape, tensor.stride()

    def is_current(self) -> bool:
        return not self.source.is_neg() and self._place == self._place_of(self.source)

    def will_change(self) -> None:
        sys.modules["torch"].autograd.graph.increment_version(self.source)


class ForeignBuffer(Buffer):
    """From DLPack."""

    def __init__(self, array: Array) -> None:
        capsule = self._export(array)
        flags = _core.dlpack_flags(capsule)
        super().__init__(capsule, False)
        self.source = array
        if flags & READ_ONLY_FLAG or _is_immutable(array):
            self.refusal = "it is read-only"
        # Not every producer sets the flag, but two copies cannot have one address.
        elif flags & COPY_FLAG or (
            all(self.shape) and _core.Buffer(self._export(array), False).address != self.address
        ):
            self.refusal = "its DLPack export is a copy, so writing would not reach it"

    @staticmethod
    def _export(array: Array) -> object:
        try:
            return array.__dlpack__(max_version=(1, 0))
        except TypeError:  # A producer from before that version.
            return array.__dlpack__()


def _is_immutable(array: Array) -> bool:
    return any(kind.__module__.partition(".")[0] in IMMUTABLE for kind in type(array).__mro__)


def _buffer_of(array: Array) -> Buffer:
    if isinstance(array, np.ndarray):
        return NumpyBuffer(array)
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        return TorchBuffer(array)
    if type(array).__name__ == "PyCapsule":
        return Buffer(array, False)
    cause = "it is not an array on the CPU, with DLPack or the buffer protocol"
    if hasattr(array, "__dlpack__"):
        try:
            return ForeignBuffer(array)
        except (BufferError, TypeError) as error:
            cause = str(error)
    try:
        memory = memoryview(array)
    except (BufferError, TypeError):
        raise TypeError(cause) from None
    # Through NumPy, which also knows the buffers that have no strides, such as those of ctypes.
    buffer = Buffer(np.asarray(memory), False)
    buffer.source = array
    buffer.refusal = "it is read-only" if memory.readonly or _is_immutable(array) else None
    return buffer


def readable(array: Array, role: str) -> Buffer:
    try:
        return _buffer_of(array)
    except TypeError as error:
        raise TypeError(f"{role}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{role}: {error}") from None


def writable(array: Array, role: str) -> Buffer:
    buffer = readable(array, role)
    if buffer.refusal is not None:
        raise ValueError(f"{role}: {buffer.refusal}")
    return buffer


def phantom(dtype: int, shape: Sequence[int], strides: Sequence[int]) -> Buffer:
    """A buffer with no memory, which only lends its type and layout."""
    is_bf16 = DTYPES[dtype] == "bfloat16"
    one = np.zeros(1, np.uint16 if is_bf16 else DTYPES[dtype])
    spread = np.lib.stride_tricks.as_strided(one, shape, [one.itemsize * s for s in strides])
    return Buffer(spread, is_bf16)


def array_like(buffer: _core.Buffer) -> Floats:
    """A new one with that shape and order of axes, in float64 if it is, and else in float32."""
    order = sorted(range(len(buffer.shape)), key=lambda axis: -abs(buffer.strides[axis]))
    dense: Floats = np.empty(
        [buffer.shape[axis] for axis in order], np.float64 if buffer.dtype == 3 else np.float32
    )
    return dense.transpose([order.index(axis) for axis in range(len(order))])


def raw(data: Array) -> Buffer:
    """The bytes of a contiguous object."""
    return NumpyBuffer(np.frombuffer(data, np.uint8))
