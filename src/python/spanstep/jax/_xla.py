"""The custom call behind spanstep.jax. xla_step.h describes its operands and attributes."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .. import _core
from .._buffers import DTYPES, STATE_DTYPES
from .._keywords import Axes
from .._options import axis_lists, encoded

jax.ffi.register_ffi_target("spanstep_tree", _core.xla_handler(), platform="cpu")


def _refuse(context: Any, _: Any) -> Any:
    raise ValueError(
        f"spanstep runs on the CPU, but these arrays are on {context.module_context.platforms[0]}; "
        'move them by jax.device_put(tree, jax.devices("cpu")[0]), or set JAX_PLATFORMS=cpu'
    )


# The identity, which compiles only for the CPU. A traced array does not yet know its device.
_on_cpu = Primitive("spanstep_on_cpu")
_on_cpu.def_abstract_eval(lambda x: x)
_on_cpu.def_impl(lambda x: x)
batching.defvectorized(_on_cpu)
mlir.register_lowering(_on_cpu, _refuse)
mlir.register_lowering(_on_cpu, lambda _, x: [x], platform="cpu")


class Leaf:
    """A leaf under a group's options: the view that the rule sees, and the arrays of its state."""

    def __init__(
        self, name: str, like: Any, group: Mapping[str, Any], rule: int, axes: Axes
    ) -> None:
        if like.dtype.name not in DTYPES:
            raise TypeError(f'"{name}" is {like.dtype}, but must be one of {", ".join(DTYPES)}')
        self.name, self.shape, self.group, self.rule = name, like.shape, group, rule
        self.options, dtype = encoded(group), DTYPES.index(like.dtype.name)
        layout = _core.layout(self.options, name, dtype, list(like.shape), [], *axis_lists(axes))
        if not layout["is_in_place"]:
            raise ValueError(
                f'weights of "{name}": its axes of each kind (stack, fan-out, fan-in) '
                "must be neighbors"
            )
        self.seen_as: list[int] = layout["shape"]
        self.view = len(self.seen_as), *self.seen_as, *layout["strides"]
        self.state: dict[str, tuple[tuple[int, ...], str]] = {}
        for label, own_dtype, shape, _ in layout["state"]:
            size = math.prod(shape)
            if STATE_DTYPES[own_dtype] == "float64" != like.dtype.name:
                # JAX would narrow float64, so it is kept as its bits.
                self.state[label] = (size, 2), "uint32"
            else:
                # With 8 bits, the state's order is the rule's and not the leaf's.
                is_alike = size == math.prod(like.shape) and group.get("state_dtype") != "i8"
                self.state[label] = like.shape if is_alike else (size,), STATE_DTYPES[own_dtype]
        self._key = name, self.options, rule, self.view

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Leaf) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _found_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {
            label: (array.shape, array.dtype.name)
            for label, array in state.get(self.name, {}).items()
        }

    def fits(self, state: Mapping[str, Any] | None) -> bool:
        return state is not None and self._found_in(state) == self.state

    def tensors_in(self, state: Mapping[str, Mapping[str, Any]]) -> list[Any]:
        """The library trusts these to be as large as it needs."""
        if not self.fits(state):
            raise ValueError(
                f'the state of "{self.name}" holds {self._found_in(state) or "nothing"}, '
                f"but {self.group['rule']} needs {self.state or 'nothing'}; "
                "it is from another tree or another optimizer"
            )
        return [state[self.name][label] for label in self.state]


class Call(NamedTuple):
    """All that a compiled call depends on, beside its arrays' shapes and types."""

    leaves: tuple[Leaf, ...]
    options: bytes
    threads: int
    schedule: bytes

    def groups(self) -> list[tuple[bytes, int]]:
        return list(dict.fromkeys((leaf.options, leaf.rule) for leaf in self.leaves))

    def run(
        self,
        steps: Any,
        factors: Sequence[Any],
        arrays: Sequence[Any],
        results: Sequence[Any],
        aliases: dict[int, int] | None,
    ) -> list[Any]:
        """It averages if there are no aliases."""
        groups = self.groups()
        text = [
            self.options,
            self.schedule,
            *(own for own, _ in groups),
            *(leaf.name.encode() for leaf in self.leaves),
        ]
        numbers = [aliases is None, self.threads, len(groups)]
        for leaf in self.leaves:
            numbers += [groups.index((leaf.options, leaf.rule)), *leaf.view]
        function = jax.ffi.ffi_call(
            "spanstep_tree",
            [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results],
            vmap_method="sequential",
            input_output_aliases=aliases or {},
        )
        return list(
            function(
                _on_cpu.bind(jnp.asarray(steps, jnp.int32).reshape(())),
                jnp.stack([jnp.asarray(factor, jnp.float32).reshape(()) for factor in factors]),
                *arrays,
                text=b"".join(part + b"\0" for part in text).decode(),
                numbers=np.array(numbers, np.int64),
            )
        )


@functools.partial(jax.jit, static_argnums=0)
def step(call: Call, steps: Any, scale: Any, rates: list[Any], operands: list[Any]) -> Any:
    """For each leaf, it takes weights, gradient and state, and gives the change and the state."""
    arrays: list[Any] = []
    results, aliases = [jnp.zeros((), bool), jnp.zeros((), "float32")], {}
    for weights, gradient, *tensors in operands:
        if gradient.dtype != weights.dtype:
            gradient = gradient.astype(jnp.promote_types(weights.dtype, "float32"))
        arrays.append(weights)
        for array in gradient, *tensors:
            aliases[2 + len(arrays)] = len(results)
            arrays.append(array)
            results.append(array)
    factors = [scale, *(rates[rule] for _, rule in call.groups())]
    applied, norm, *rest = call.run(steps, factors, arrays, results, aliases)
    given = iter(rest)
    return steps + applied, applied, norm, [[next(given) for _ in own[1:]] for own in operands]


@functools.partial(jax.jit, static_argnums=0)
def average(call: Call, steps: Any, operands: list[Any]) -> Any:
    """Each leaf's operands are its weights and its state."""
    arrays = [array for own in operands for array in own]
    return call.run(steps, [1], arrays, [own[0] for own in operands], None)
