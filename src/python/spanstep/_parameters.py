"""Which of the caller's arrays an optimizer points to, and what keeps those pointers right."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._buffers import Array, Buffer, TorchBuffer, readable, writable
from ._options import axis_lists


class Binding(NamedTuple):
    buffer: Buffer | None = None
    rows: Buffer | None = None  # Of a sparse gradient.
    owner: Any = None  # The tensor of PyTorch whose `.grad` this is, which PyTorch replaces.

    def can_move(self) -> bool:
        return self.owner is not None or getattr(self.buffer, "source", None) is not None


class Parameter:
    """Once it is registered, only the library's calls write `weights` and `grad`.

    So no interrupt can set them apart from what the library points to.
    """

    id: int

    def __init__(self, name: str, group: int, axes: Mapping[str, Any], like: Buffer) -> None:
        self.name, self.group, self.axes = name, group, axes
        self.layout = like.dtype, like.shape, like.strides  # The arguments of `phantom`.
        self.weights = self.grad = Binding()
        self.kept: list[Any] = []  # Keeps state in the host's memory alive.

    def subject(self, role: str) -> str:
        return subject(self.name, role)

    def as_gradient(self, gradient: Array) -> Binding:
        if gradient is None:
            return Binding()
        weights, owner = self.weights.buffer, None
        if isinstance(weights, TorchBuffer) and weights.source.is_leaf:
            owner = weights.source if weights.source.grad is gradient else None
        return Binding(readable(gradient, self.subject("grad")), owner=owner)


def subject(name: str, role: str) -> str:
    return f'{"gradient" if role == "grad" else role} of "{name}"'


class Parameters:
    """Calls work without the GIL, so threads that share an object wait for each other."""

    def __init__(self) -> None:
        self._core, self._lock = _core.Optimizer(), threading.RLock()
        self._params: dict[str, Parameter] = {}
        self._movable: dict[str, None] = {}  # At least the names of those whose arrays can move.

    def _param(self, name: str) -> Parameter:
        if name not in self._params:
            raise KeyError(f'no parameter is named "{name}"')
        return self._params[name]

    def _register(self, param: Parameter, like: Buffer, state: Sequence[int] | None = None) -> None:
        param.name.encode()  # For its error, if it is no text.
        if param.weights.can_move() or param.grad.can_move():
            self._movable[param.name] = None
        self._core.add(self._params, param, like, *axis_lists(param.axes), state)

    def _bind(self, param: Parameter, role: str, binding: Binding) -> None:
        if binding.can_move():
            self._movable[param.name] = None
        self._core.bind(param, role, binding)

    def _movables(self) -> list[Parameter]:
        return [self._params[name] for name in self._movable if name in self._params]

    def _follow(self, *roles: str, only: Parameter | None = None) -> None:
        """Rebinds the arrays that have moved. A call that uses bound memory needs this first."""
        for param in self._movables() if only is None else [only]:
            for role in roles:
                buffer, rows, owner = getattr(param, role)
                known = None if buffer is None else buffer.source
                array = known if owner is None else owner.grad
                if array is known and (buffer is None or buffer.is_current()):
                    continue
                take = writable if role == "weights" else readable
                fresh = None if array is None else take(array, param.subject(role))
                self._bind(param, role, Binding(fresh, rows, owner))

    def _will_change(self, role: str, *, stepping: bool = False) -> None:
        for param in self._movables():
            buffer = getattr(param, role).buffer
            if buffer is not None and (not stepping or param.grad.buffer):
                buffer.will_change()

    def _declared(self, name: str) -> Parameter:
        if (param := self._param(name)).weights.buffer is not None:
            raise ValueError(f'"{name}" is stepped in place; register it by declare')
        return param

    def _lend(
        self, weights: Mapping[str, Array], taken: Iterable[int] = ()
    ) -> list[tuple[int, Buffer]]:
        """Immutable weights, for a call that only reads them and has memory at `taken` too."""
        lent, addresses = [], set(taken)
        for name, array in weights.items():
            param = self._declared(name)
            buffer = readable(array, param.subject("weights"))
            # Such arrays may share memory without being tied, which the library refuses.
            if buffer.address in addresses or 0 in buffer.strides:
                buffer = readable(np.array(array, order="C"), param.subject("weights"))
            addresses.add(buffer.address)
            lent.append((param.id, buffer))
        return lent

    def _without_bound(self, weights: object) -> dict[str, Array]:
        """What a caller gave as `weights`, less the arrays that are bound under those names."""
        rest = {}
        for name, array in weights.items() if isinstance(weights, Mapping) else ():
            own = self._param(name).weights.buffer
            if own is None or own.address != readable(array, subject(name, "weights")).address:
                rest[name] = array
        return rest
