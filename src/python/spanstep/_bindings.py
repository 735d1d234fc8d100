"""Which of the caller's arrays an optimizer points to, and what keeps those pointers right."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._buffers import Array, Buffer, Object, TorchBuffer, readable, writable
from ._options import encoded


class Declaration(NamedTuple):
    """How a parameter was registered. `layout` is the arguments of `phantom`."""

    group: int
    axes: Mapping[str, Any]
    layout: tuple[int, list[int], list[int]]


class Binding(NamedTuple):
    buffer: Buffer | None = None
    rows: Buffer | None = None  # Of a sparse gradient.
    owner: Any = None  # The tensor of PyTorch whose `.grad` this is, which PyTorch replaces.


def subject(name: str, role: str) -> str:
    return f'{"gradient" if role == "grad" else role} of "{name}"'


class Bindings(Object):
    """The library's own calls write `_params` and `_bound`, so no interrupt can set them apart."""

    def __init__(self, handle: object) -> None:
        super().__init__("optimizer", handle)
        self._params: dict[str, tuple[Declaration, int]] = {}  # With their ids.
        self._bound: dict[tuple[str, str], tuple[Binding]] = {}  # By name, and weights or grad.
        self._movable: dict[tuple[str, str], None] = {}  # At least those whose arrays can move.

    def _id(self, name: str) -> int:
        if name not in self._params:
            raise KeyError(f'no parameter is named "{name}"')
        return self._params[name][1]

    def _binding(self, name: str, role: str) -> Binding:
        return self._bound.get((name, role), (Binding(),))[0]

    def _register(self, group: int, name: str, buffer: Buffer, axes: Mapping[str, Any]) -> None:
        """Leaves the weights unbound if the buffer is."""
        declaration = Declaration(group, axes, (buffer.dtype, buffer.shape, buffer.strides))
        arguments = group, name.encode(), buffer, encoded(axes)
        key = name, "weights"
        try:
            if name not in self._params:
                self._bound[key] = (Binding(buffer if buffer.is_bound else None),)
                if buffer.is_bound and buffer.source is not None:
                    self._movable[key] = None
            self._call("add_array", *arguments, record=(self._params, name, declaration))
        finally:
            if name not in self._params:
                self._bound.pop(key, None)

    def _bind(self, name: str, role: str, binding: Binding) -> None:
        param, (buffer, rows, owner) = self._id(name), binding
        if owner is not None or (buffer is not None and buffer.source is not None):
            self._movable[name, role] = None
        record = self._bound, (name, role), binding
        if rows is None:
            self._call(f"set_{role}_array", param, buffer, record=record)
        else:
            self._call("set_grad_rows", param, rows, buffer, record=record)

    def _bind_gradient(self, name: str, gradient: Array) -> None:
        if gradient is None:
            return self._bind(name, "grad", Binding())
        weights, owner = self._binding(name, "weights").buffer, None
        if isinstance(weights, TorchBuffer) and weights.source.is_leaf:
            owner = weights.source if weights.source.grad is gradient else None
        self._bind(name, "grad", Binding(readable(gradient, subject(name, "grad")), owner=owner))

    def _follow(self, *roles: str, only: str | None = None) -> None:
        """Rebinds the arrays that have moved. A call that uses bound memory needs this first."""
        for name, role in list(self._movable) if only is None else [(only, r) for r in roles]:
            if role not in roles or name not in self._params:
                continue
            buffer, rows, owner = self._binding(name, role)
            known = None if buffer is None else buffer.source
            array = known if owner is None else owner.grad
            if array is known and (buffer is None or buffer.is_current()):
                continue
            take = writable if role == "weights" else readable
            fresh = None if array is None else take(array, subject(name, role))
            self._bind(name, role, Binding(fresh, rows, owner))

    def _will_change(self, role: str, *, stepping: bool = False) -> None:
        for name, own_role in self._movable:
            buffer = self._binding(name, role).buffer if own_role == role else None
            if buffer is not None and (not stepping or self._binding(name, "grad").buffer):
                buffer.will_change()

    def _lendable(self, weights: Mapping[str, Array], taken: Iterable[int]) -> dict[str, Buffer]:
        """Immutable weights, for a call that only reads them and has memory at `taken` too."""
        buffers, addresses = {}, set(taken)
        for name, array in weights.items():
            self._check_declared(name)
            buffer = readable(array, subject(name, "weights"))
            # Such arrays may share memory without being tied, which the library refuses.
            if buffer.address in addresses or 0 in buffer.strides:
                buffer = readable(np.array(array, order="C"), subject(name, "weights"))
            addresses.add(buffer.address)
            buffers[name] = buffer
        return buffers

    def _check_declared(self, name: str) -> None:
        self._id(name)
        if self._binding(name, "weights").buffer is not None:
            raise ValueError(f'"{name}" is stepped in place; register it by declare')

    def _without_bound(self, weights: object) -> dict[str, Array]:
        """What a caller gave as `weights`, less the arrays that are bound under those names."""
        rest = {}
        for name, array in weights.items() if isinstance(weights, Mapping) else ():
            own = self._binding(name, "weights").buffer
            if own is None or own.address != readable(array, subject(name, "weights")).address:
                rest[name] = array
        return rest

    def _loan(self, buffers: Mapping[str, Buffer]) -> list[tuple[int, Buffer]]:
        return [(self._id(name), buffer) for name, buffer in buffers.items()]
