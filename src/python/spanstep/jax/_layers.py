"""What a tree's names, shapes and classes tell of its leaves. A name is a path, joined by dots.

Flax and Haiku store a layer's weights as [*stack, *inputs, *outputs], where the stack comes from
scan or vmap. A `Split` is the numbers of stack and output axes. Each piece of evidence rules some
splits out, and a leaf's axes are known if one is left.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._keywords import Axes
from .._options import HEADS

Split = tuple[int, int]

_WEIGHTS = re.compile(r"(?:kernel|weights?|w)(_?\d*)", re.IGNORECASE)
_DENSE = re.compile(
    r"(Scan|Vmap|Checkpoint|Remat|Jit)*Dense_\d+|(up|gate|down|gate_up)_proj|(fc|linear|dense)_?\d*"
)
_LIFTED = re.compile(r"Scan|Vmap|__layer_stack")
_QUERIES, _OUTS = ("query", "q_proj", "q", "wq"), ("out", "o_proj", "out_proj", "o", "wo")
_INTO_HEADS = {*_QUERIES, "key", "k_proj", "k", "wk", "value", "v_proj", "v", "wv"}


def all_axes(rank: int) -> Iterator[Axes]:
    return map(_axes_of, _all_splits(rank))


def _all_splits(rank: int) -> list[Split]:
    return [
        (stacked, outputs) for stacked in range(rank - 1) for outputs in range(1, rank - stacked)
    ]


def _axes_of(split: Split) -> Axes:
    return {"fan_out": list(range(-split[1], 0)), "stack": list(range(split[0]))}


def _parts(name: str) -> list[str]:
    return re.split(r"[./]", name.rstrip("'"))


class Layers:
    def __init__(self, params: Any) -> None:
        self.leaves: dict[str, Any] = {}  # Each one's shape and dtype.
        self._equinox: dict[str, Any] = {}  # The layer of eqx.nn that holds a leaf.
        for path, leaf in jax.tree_util.tree_flatten_with_path(params)[0]:
            # Flax's boxes, such as nnx.Param and nn.Partitioned, hold their array in an attribute.
            if path and getattr(path[-1], "name", None) in ("value", "raw_value"):
                path = path[:-1]
            name = str(jax.tree_util.keystr(path, simple=True, separator=".")) or "weights"
            while name in self.leaves:  # The keys "a.b" and ("a", "b") are two leaves.
                name += "'"
            self.leaves[name] = jax.ShapeDtypeStruct(
                jnp.shape(leaf), jax.dtypes.canonicalize_dtype(jnp.result_type(leaf))
            )
            if path and getattr(path[-1], "name", None) == "weight":
                self._equinox[name] = _equinox_layer(params, path[:-1])
        self._shapes = {tuple(_parts(name)): like.shape for name, like in self.leaves.items()}

    def is_hidden(self, name: str) -> bool:
        """Whether it is a layer's matrix, and no embedding or output layer. In a tree that has no
        such layers, any matrix is."""
        is_layer = self._is_layer(name) or (not self._has_layers and not self._is_table(name))
        shape = self.leaves[name].shape
        if (
            not is_layer
            or sum(side > 1 for side in shape) < 2
            or not HEADS.isdisjoint(_parts(name))
        ):
            return False
        if (axes := self._known_axes(name)) is None:
            return True
        outputs = math.prod(shape[axis] for axis in axes["fan_out"])
        inputs = math.prod(shape) // outputs // math.prod(shape[axis] for axis in axes["stack"])
        return min(inputs, outputs) > 1 and name not in self._heads

    def axes_of(self, name: str, *, is_needed: bool, is_named: bool) -> Axes:
        """Raises if they are needed and not known. A matrix that `is_named` for the rule, with no
        word of its kind, is [in, out]."""
        shape = self.leaves[name].shape
        axes: Axes | None = self._known_axes(name)
        if axes is not None:
            return axes
        is_plain = len(shape) == 2 and (
            shape[0] == shape[1] or (is_named and _parts(name)[-1] != "weight")
        )
        if not is_needed or len(shape) < 2 or is_plain:
            return {"fan_out": -1}
        choices = (
            [{"fan_out": [-1]}, {"fan_out": [0]}]
            if len(shape) == 2
            else list(map(_axes_of, self._splits(name) or _all_splits(len(shape))))
        )
        raise ValueError(
            f'"{name}" has the shape {list(shape)}, and nothing tells which axes are its '
            "outputs and which a stack. "
            f'Write route=lambda path, leaf: AXES if path == "{name}" else None, '
            'where AXES is "partner" or one of: ' + ", ".join(map(str, choices))
        )

    def _is_table(self, name: str) -> bool:
        if self._equinox.get(name) is not None:
            return type(self._equinox[name]).__name__ == "Embedding"
        return "emb" in _parts(name)[-1].lower() or _parts(name)[-1] in ("wte", "wpe")

    def _is_layer(self, name: str) -> bool:
        if (layer := self._equinox.get(name)) is not None:
            return hasattr(layer, "out_features") or hasattr(layer, "num_spatial_dims")
        return _parts(name)[-1] in ("kernel", "w")

    @functools.cached_property
    def _has_layers(self) -> bool:
        return any(map(self._is_layer, self.leaves))

    def _known_axes(self, name: str) -> Any:
        shape, (*_, module, own) = self.leaves[name].shape, ["", *_parts(name)]
        if len(shape) < 2:
            return None
        if self._equinox.get(name) is not None and self._is_layer(name):
            stacked = len(shape) - 2 - getattr(self._equinox[name], "num_spatial_dims", 0)
            return {"fan_out": [stacked], "stack": list(range(stacked))}
        if len(shape) == 2:
            bias = self._bias_of(name)
            if bias == shape[:1] != shape[1:]:
                return {"fan_out": [0], "stack": []}
            is_known = (
                own in ("kernel", "w") or self._is_table(name) or bias == shape[1:] != shape[:1]
            )
            return _axes_of((0, 1)) if is_known else None
        if own == "w" and re.fullmatch(r"conv\d_d_transpose(_\d+)?", module):
            return None  # Haiku's is [*window, out, in], whose inputs are no neighbors.
        splits = self._splits(name)
        return _axes_of(splits[0]) if len(splits) == 1 else None

    def _bias_of(self, name: str) -> tuple[int, ...] | None:
        *parent, own = _parts(name)
        found = _WEIGHTS.fullmatch(own)
        names = (
            [start + found[1] for start in ("bias", "b")] if found else ["1"] if own == "0" else []
        )
        return next(
            (self._shapes[(*parent, each)] for each in names if (*parent, each) in self._shapes),
            None,
        )

    def _splits(self, name: str, *, by_itself: bool = False) -> list[Split]:
        shape, parts = self.leaves[name].shape, _parts(name)
        *parent, module = (parts[:-1] or [""]) if _WEIGHTS.fullmatch(parts[-1]) else parts
        rank, splits = len(shape), _all_splits(len(shape))

        def narrow(holds: Any) -> None:
            """Weaker evidence comes later, and counts only if it agrees with the earlier."""
            splits[:] = [split for split in splits if holds(*split)] or splits

        bias = self._bias_of(name)
        narrow(lambda stacked, outputs: bias == shape[:stacked] + shape[rank - outputs :])
        if _DENSE.fullmatch(module):
            narrow(lambda stacked, outputs: (stacked, outputs) == (rank - 2, 1))
        lifts = sum(len(_LIFTED.findall(part)) for part in (*parent, module))
        if by_itself:
            return splits
        depth = self._depth_of(tuple(parent))
        narrow(lambda stacked, _: stacked >= max(lifts, depth or 0))
        if module in _INTO_HEADS or module in _OUTS:
            for head_axes in self._head_axes(parent, module, shape):
                narrow(
                    lambda stacked, outputs, axes=head_axes: (
                        (stacked, outputs)
                        == (rank - 1 - axes, axes if module in _INTO_HEADS else 1)
                    )
                )
        elif "conv" in module.lower():
            # Its window is what the stack leaves. That is known from its neighbors, or from a
            # window of equal sides.
            stack = max(lifts, depth or 0)
            window = shape[stack:-2]
            if depth is not None or len(set(window)) == 1:
                narrow(lambda stacked, outputs: (stacked, outputs) == (stack, 1))
        return splits

    def _head_axes(self, parent: list[str], module: str, shape: tuple[int, ...]) -> list[int]:
        """How many axes an attention's heads take: 2 for [heads, dim], or 1. Empty if unknown."""

        def kernel_of(names: tuple[str, ...]) -> tuple[int, ...]:
            keys = [(*parent, name, own) for name in names for own in ("kernel", "w")]
            return next((self._shapes[key] for key in keys if key in self._shapes), ())

        query, out = kernel_of(_QUERIES), kernel_of(_OUTS)
        if query and out:  # One is the other's mirror image.
            found = [
                axes
                for axes in (1, 2)
                if len(query) > axes
                and out == (*query[: -1 - axes], *query[-axes:], query[-1 - axes])
            ]
        else:
            width, *heads = shape[-3:] if module in _INTO_HEADS else (shape[-1], *shape[-3:-1])
            found = [
                axes
                for axes, holds in ((1, shape[-1] == shape[-2]), (2, width == math.prod(heads)))
                if holds
            ]
        return found if len(found) == 1 else []

    def _depth_of(self, module: tuple[str, ...]) -> int | None:
        """How many stack axes the leaves of a module have in common, if any of them shows it."""
        if module in self._depths:
            return self._depths[module]
        return (self._depth_of(module[:-1]) or None) if module else None

    @functools.cached_property
    def _depths(self) -> dict[tuple[str, ...], int]:
        shown: defaultdict[tuple[str, ...], list[Any]] = defaultdict(list)
        below: defaultdict[tuple[str, ...], list[Any]] = defaultdict(list)
        for name, like in self.leaves.items():
            parts, rank = tuple(_parts(name)), len(like.shape)
            splits = self._splits(name, by_itself=True) if self._is_layer(name) and rank > 1 else []
            # A norm's scale is a vector, apart from its stack.
            own = (
                [rank - 1]
                if parts[-1] == "scale" and rank
                else [splits[0][0]]
                if len(splits) == 1
                else []
            )
            for end in range(len(parts)):
                shown[parts[:end]] += own
                below[parts[:end]].append(like.shape)
        return {
            module: min(depths)
            if len({shape[: min(depths)] for shape in below[module]}) == 1
            else 0
            for module, depths in shown.items()
            if depths
        }

    @functools.cached_property
    def _heads(self) -> set[str]:
        """Layers that are as wide as an embedding table is long, and that no neighbor reads."""
        lengths = {
            like.shape[0]
            for name, like in self.leaves.items()
            if self._is_table(name) and len(like.shape) == 2
        }
        neighbors = defaultdict(list)
        for name, like in self.leaves.items():
            if self._is_layer(name) and len(like.shape) == 2:
                *parent, module = ["", *_parts(name)][:-1]
                outputs = like.shape[self._known_axes(name)["fan_out"][0]]
                number = re.fullmatch(r"(?:Dense_|linear_?|)(\d*)", module)
                place = int(number[1] or 0) if number else None
                neighbors[tuple(parent)].append(
                    (name, module, place, math.prod(like.shape) // max(outputs, 1), outputs)
                )
        return {
            name
            for layers in neighbors.values()
            for name, module, place, _, outputs in layers
            if outputs in lengths
            and (
                module == "output"
                or not any(
                    inputs == outputs and (place is None or other is None or other >= place)
                    for _, _, other, inputs, _ in layers
                )
            )
        }


def _equinox_layer(tree: Any, path: tuple[Any, ...]) -> Any:
    """The node at that path, if it is a layer of eqx.nn."""
    for key in path:
        if hasattr(key, "name"):
            tree = getattr(tree, key.name, None)
        elif isinstance(tree, list | tuple | dict):
            tree = tree[key.idx if hasattr(key, "idx") else key.key]
    return (
        tree
        if any(kind.__module__.startswith("equinox.nn") for kind in type(tree).__mro__)
        else None
    )
