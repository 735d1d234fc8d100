"""The custom call behind spanstep.jax. xla_step.h describes its operands and attributes."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from . import _core
from ._buffers import DTYPES
from ._keywords import Axes
from ._options import encoded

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

    def __init__(self, name: str, like: Any, group: Mapping[str, Any], axes: Axes) -> None:
        if like.dtype.name not in DTYPES:
            raise TypeError(f'"{name}" is {like.dtype}, but must be one of {", ".join(DTYPES)}')
        self.name, self.group, self.options = name, group, encoded(group)
        self.is_half = like.dtype.itemsize == 2
        fan_out, stack = (
            np.ravel(listed).tolist() for listed in (axes.get("fan_out", -1), axes.get("stack", ()))
        )
        dtype, shape = DTYPES.index(like.dtype.name), list(like.shape)
        layout = json.loads(
            _core.leaf_layout(self.options.decode(), name, shape, dtype, fan_out, stack)
        )
        self.seen_as: list[int] = layout["shape"]
        self.strides: list[int] = layout["strides"]
        self.state: dict[str, tuple[tuple[int, ...], str]] = {}
        for label, own_dtype, size in layout["state"]:
            if DTYPES[own_dtype] == "float64" != like.dtype.name:
                # JAX would narrow float64, so it is kept as its bits.
                self.state[label] = (size, 2), "uint32"
            else:
                own_shape = tuple(shape) if size == math.prod(shape) else (size,)
                self.state[label] = own_shape, DTYPES[own_dtype]

    def tensors_in(self, state: Mapping[str, Mapping[str, Any]]) -> list[Any]:
        """The library trusts these to be as large as it needs."""
        own = state.get(self.name, {})
        found = {label: (array.shape, array.dtype.name) for label, array in own.items()}
        if found != self.state:
            raise ValueError(
                f'the state of "{self.name}" holds {found or "nothing"}, but {self.group["rule"]} '
                f"needs {self.state or 'nothing'}; it is from another tree or another optimizer"
            )
        return [own[label] for label in self.state]


def call(
    leaves: Sequence[Leaf],
    operands: Sequence[Any],
    results: Sequence[Any],
    aliases: dict[int, int],
    *,
    options: Mapping[str, Any],
    schedule: bytes = b"",
    averages: bool = False,
) -> list[Any]:
    groups = list(dict.fromkeys(leaf.options for leaf in leaves))
    text = [encoded(options), schedule, *groups, *(leaf.name.encode() for leaf in leaves)]
    numbers = [averages, options.get("threads", 0), len(groups)]
    for leaf in leaves:
        numbers += [groups.index(leaf.options), len(leaf.seen_as), *leaf.seen_as, *leaf.strides]
    function = jax.ffi.ffi_call(
        "spanstep_tree",
        [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results],
        vmap_method="sequential",
        input_output_aliases=aliases,
    )
    steps, lr_scale, *arrays = operands
    return list(
        function(
            _on_cpu.bind(jnp.asarray(steps, jnp.int32).reshape(())),
            jnp.asarray(lr_scale, jnp.float32).reshape(()),
            *arrays,
            text=b"".join(part + b"\0" for part in text).decode(),
            numbers=np.array(numbers, np.int64),
        )
    )
