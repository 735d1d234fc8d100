"""The rules as optax transformations, which work inside `jit`, `lax.scan` and `vmap` on the CPU.

tx = spanstep.jax.optimizer(spanstep.Muon(lr=0.02), partner=spanstep.AdamW(lr=3e-3))
state = tx.init(params)
updates, state = tx.update(grads, state, params)
params = optax.apply_updates(params, updates)
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from . import _flax_names, _xla
from ._keywords import Axes, HostOptions, split
from ._optimizer import Optimizer
from ._options import Rule, Schedule, group_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["State", "Transformation", "optimizer"]

Tree = Any
Route = Callable[[str, Any], Literal["rule", "partner"] | Rule | Axes | None]


class State(NamedTuple):
    """Plain arrays. `applied` and `grad_norm` tell of the last update, and affect no later one."""

    steps: jax.Array  # How many the guard has let through.
    applied: jax.Array
    grad_norm: jax.Array  # Before clipping; -1 if neither the guard nor clipping is on.
    tensors: dict[str, dict[str, jax.Array]]  # By the leaf's path, and the rule's own names.


class Transformation(optax.GradientTransformation):  # type: ignore[misc]
    """An optax transformation with two more functions."""

    _settings: _Settings

    def describe(self, params: Tree) -> str:
        """A table of each leaf's path, shape and rule, and of the matrices that the rule sees."""
        rows = [("leaf", "shape", "rule", "seen as", "decay")]
        plan = self._settings.plan(params)
        for index, leaf in plan.leaves.items():
            shape, seen_as = str(list(plan.arrays[index].shape)), str(leaf.seen_as)
            decay = f"{leaf.group['weight_decay']:g}"
            rows.append((leaf.name, shape, leaf.group["rule"], seen_as, decay))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def average(self, state: State, params: Tree) -> Tree:
        """The weights to evaluate, under `average_decay` or a schedule-free rule.

        Leaves whose rule keeps no average stay as they are.
        """
        return self._settings.average(state, params)


def optimizer(
    rule: Rule,
    *,
    partner: Rule | None = None,
    schedule: Callable[[Any], Any] | None = None,
    route: Route | None = None,
    decay_mask: Tree | Callable[[Tree], Tree] = True,
    **options: Unpack[HostOptions],
) -> Transformation:
    """An optax transformation for any pytree. Its updates include the learning rate and the decay.

    rule: For every leaf or, with a partner, for the hidden matrices: leaves named "kernel", except
        within a module named head, lm_head, logits, logits_dense, classifier or unembed.
    partner: For all other leaves.
    schedule: From the number of steps taken to a factor for each rule's `lr`: one of
        `spanstep.schedule` or of optax, or any function that JAX can trace.
    route: Gets each leaf's path, such as "params.Dense_0.kernel", and its shape and dtype. It
        returns None for the usual choice, "rule", "partner", another rule, or axes such as
        {"fan_out": 0, "stack": []}, along which `rule` then takes the leaf.
    decay_mask: False for the leaves that get no weight decay: a prefix of the tree, or a function
        from the tree to one.

    The other options are those of `spanstep.Optimizer` and its `add_group`. Threads are XLA's.
    """
    own, precision = split(options)
    trial = Optimizer(**own)  # Reports a bad option now, and not from within XLA.
    for each in (rule,) if partner is None else (rule, partner):
        trial.add_group(each, **precision)
    settings = _Settings(rule, partner, schedule, route, decay_mask, own, precision)
    compiled = jax.jit(settings.update)

    def update(updates: Tree, state: State, params: Tree = None) -> Any:
        if params is None:
            raise ValueError("spanstep needs the weights: call update(grads, state, params)")
        return compiled(updates, state, params)

    transformation = Transformation(settings.init, update)
    transformation._settings = settings
    return transformation


class _Plan(NamedTuple):
    structure: Any
    arrays: list[Any]
    leaves: dict[int, _xla.Leaf]  # By their places in `arrays`. Integers and empty ones have none.


def _name_of(path: tuple[Any, ...]) -> str:
    # Flax's boxes, such as nnx.Param and nn.Partitioned, hold their array in an attribute.
    if path and getattr(path[-1], "name", None) in ("value", "raw_value"):
        path = path[:-1]
    return str(jax.tree_util.keystr(path, simple=True, separator=".")) or "weights"


@dataclass(eq=False)
class _Settings:
    rule: Rule
    partner: Rule | None
    schedule: Callable[[Any], Any] | None
    route: Route | None
    decay_mask: Any
    options: dict[str, Any]
    precision: dict[str, Any]

    def plan(self, params: Tree) -> _Plan:
        with_paths, structure = jax.tree_util.tree_flatten_with_path(params)
        arrays = [leaf for _, leaf in with_paths]
        arrays = [each if hasattr(each, "dtype") else jnp.asarray(each) for each in arrays]
        shapes: dict[str, tuple[int, ...]] = {}
        for (path, _), array in zip(with_paths, arrays, strict=True):
            name = _name_of(path)
            while name in shapes:  # The keys "a.b" and ("a", "b") are two leaves.
                name += "'"
            shapes[name] = tuple(array.shape)
        mask = self.decay_mask(params) if callable(self.decay_mask) else self.decay_mask
        decays = jax.tree.leaves(
            jax.tree.map(lambda on, part: [bool(on)] * len(jax.tree.leaves(part)), mask, params)
        )
        leaves = {}
        for index, (name, array, decays_it) in enumerate(zip(shapes, arrays, decays, strict=True)):
            if jnp.issubdtype(array.dtype, jnp.inexact) and all(array.shape):
                like = jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))
                leaves[index] = self._leaf(name, like, shapes, decays_it)
        return _Plan(structure, arrays, leaves)

    def _leaf(self, name: str, like: Any, shapes: _flax_names.Shapes, decays: bool) -> _xla.Leaf:
        def under(rule: Rule, axes: Axes) -> _xla.Leaf:
            group = group_options(rule) | self.precision | ({} if decays else {"weight_decay": 0})
            return _xla.Leaf(name, like, group, axes)

        axes = _flax_names.axes_of(name, shapes)
        choice = None if self.route is None else self.route(name, like)
        if isinstance(choice, Rule):
            return under(choice, axes)
        if isinstance(choice, Mapping) and set(choice) <= set(Axes.__annotations__):
            return under(self.rule, choice)
        if choice == "rule" or (choice is None and self.partner is None):
            return under(self.rule, axes)
        if self.partner is None or choice not in ("partner", None):
            raise ValueError(
                f'route returned {choice!r} for "{name}", but must return None, "rule", a rule, '
                'a dict of fan_out and stack or, if there is a partner, "partner"'
            )
        leaf = under(self.partner, axes)
        is_matrix = len(leaf.seen_as) > 1 and min(leaf.seen_as[-2:]) > 1
        takes_rule = choice is None and is_matrix and _flax_names.is_hidden_kernel(name)
        return under(self.rule, axes) if takes_rule else leaf

    def init(self, params: Tree) -> State:
        leaves = self.plan(params).leaves.values()
        if self.partner is not None and self.route is None and leaves:
            if not any(_flax_names.is_hidden_kernel(leaf.name) for leaf in leaves):
                warnings.warn(
                    f'no leaf is a hidden "kernel", so none takes {self.rule.name}; '
                    "choose them by `route`",
                    stacklevel=2,
                )
        tensors = {
            leaf.name: {label: jnp.zeros(*form) for label, form in leaf.state.items()}
            for leaf in leaves
            if leaf.state
        }
        return State(jnp.zeros((), "int32"), jnp.zeros((), bool), jnp.zeros((), "float32"), tensors)

    def update(self, grads: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        structure, arrays, leaves = self.plan(params)
        gradients = structure.flatten_up_to(grads)
        native = self.schedule.settings if isinstance(self.schedule, Schedule) else b""
        scale = 1 if self.schedule is None or native else self.schedule(state.steps)
        operands = [state.steps, scale]
        results: list[Any] = [jnp.zeros((), bool), jnp.zeros((), "float32")]
        aliases = {}
        for index, leaf in leaves.items():
            weights, gradient = arrays[index], gradients[index]
            if getattr(gradient, "shape", None) != weights.shape:
                raise ValueError(
                    f'gradient of "{leaf.name}": its shape is {getattr(gradient, "shape", None)}, '
                    f"but the weights' is {weights.shape}"
                )
            if not leaf.is_half or gradient.dtype != weights.dtype:
                gradient = gradient.astype(jnp.promote_types(weights.dtype, "float32"))
            first = len(operands)
            operands += [weights, gradient, *leaf.tensors_in(state.tensors)]
            for place in first if leaf.is_half else first + 1, *range(first + 2, len(operands)):
                aliases[place] = len(results)
                results.append(operands[place])
        applied, norm, *rest = _xla.call(
            list(leaves.values()), operands, results, aliases, options=self.options, schedule=native
        )
        given = iter(rest)
        updates, tensors = [jnp.zeros_like(array) for array in arrays], {}
        for index, leaf in leaves.items():
            updates[index] = next(given)
            if leaf.is_half:  # In float32, adding the difference gives just the new weights.
                updates[index] = updates[index].astype("float32") - arrays[index].astype("float32")
            if leaf.state:
                tensors[leaf.name] = {label: next(given) for label in leaf.state}
        return structure.unflatten(updates), State(state.steps + applied, applied, norm, tensors)

    def average(self, state: State, params: Tree) -> Tree:
        structure, arrays, leaves = self.plan(params)
        leaves = {
            index: leaf
            for index, leaf in leaves.items()
            if leaf.group["average_decay"] is not None or "schedule_free" in leaf.group["rule"]
        }
        if not leaves:
            raise ValueError(
                "there is no average, as no rule has average_decay or is schedule-free"
            )
        operands = [state.steps, 1]
        for index, leaf in leaves.items():
            arrays[index] = jnp.asarray(arrays[index])
            operands += [arrays[index], *leaf.tensors_in(state.tensors)]
        results = [arrays[index] for index in leaves]
        averages = _xla.call(
            list(leaves.values()), operands, results, {}, options=self.options, averages=True
        )
        for index, average in zip(leaves, averages, strict=True):
            arrays[index] = average
        return structure.unflatten(arrays)
