"""PyTorch's tensors, in the forms that the library can step."""

import mmap
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack


def strides_of(shape: Iterable[int], strides: Iterable[int]) -> list[int]:
    """With 0 for the axes along which they mean nothing."""
    return [stride if side > 1 else 0 for side, stride in zip(shape, strides, strict=True)]


def conformed(
    given: Any, subject: str, dtype: torch.dtype, shape: list[int], strides: list[int]
) -> torch.Tensor:
    """The tensor itself if the library can step it, and else a copy; zeros for None."""
    if given is not None:
        if list(given.shape) != shape:
            raise ValueError(f"{subject}: its shape is {list(given.shape)}, but must be {shape}")
        if (given.dtype == torch.int8) != (dtype == torch.int8):
            raise ValueError(f"{subject}: it is {given.dtype}, but must be {dtype}")
        is_dense = given.layout is torch.strided and given.is_cpu and given.dtype == dtype
        is_aligned = is_dense and given.data_ptr() % given.element_size() == 0
        if is_aligned and strides_of(shape, given.stride()) == strides_of(shape, strides):
            return given
    tensor = _zeros(dtype, shape, strides)
    return tensor if given is None else tensor.copy_(given.to_dense())


def _zeros(dtype: torch.dtype, shape: list[int], strides: list[int]) -> torch.Tensor:
    """Large ones take memory only where they are written."""
    count = 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    if not all(shape) or count * dtype.itemsize < 4 * mmap.PAGESIZE:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").zero_()
    pages = mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).as_strided(shape, strides).data


def gradient_parts(param: torch.Tensor) -> tuple[Any, None, Any]:
    """The values, no output, and for the sparse gradient of an embedding its rows."""
    gradient = param.grad
    if gradient.layout is not torch.strided:
        if gradient.is_sparse and (gradient.sparse_dim(), gradient.dense_dim()) == (1, 1):
            rows = gradient._indices()[0].contiguous()
            return to_dlpack(gradient._values()), None, to_dlpack(rows)
        gradient = gradient.to_dense()
    elif gradient.is_neg():
        gradient = gradient.resolve_neg()
    if param.ndim > 2 and gradient.stride() != param.stride():
        gradient = torch.empty_like(param, dtype=gradient.dtype).copy_(gradient)
    return to_dlpack(gradient), None, None


def align(param: torch.Tensor, copies: dict[object, torch.Tensor]) -> None:
    """A tensor in a mapped file may start at any byte. Those that were one stay one."""
    if param.data_ptr() % param.element_size():
        place = param.data_ptr(), param.shape, param.stride()
        param.data = copies.setdefault(place, param.detach().clone())
