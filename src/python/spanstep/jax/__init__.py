"""The rules as optax transformations, which work inside `jit`, `lax.scan` and `vmap` on the CPU.

tx = spanstep.jax.optimizer(spanstep.Muon(lr=0.02), partner=spanstep.AdamW(lr=3e-3))
state = tx.init(params)
updates, state = tx.update(grads, state, params)
params = optax.apply_updates(params, updates)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._keywords import Axes, HostOptions, split
from .._optimizer import Optimizer
from .._options import Rule, Schedule, encoded, group_options, has_average, table
from . import _layers, _xla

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


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """An optax transformation with two more functions."""

    _settings: _Settings

    def describe(self, params: Tree) -> str:
        """A table of each leaf's path, shape and rule, and of the matrices that the rule sees."""
        rows = [("leaf", "shape", "rule", "seen as", "decay")]
        for leaf in self._settings.plan(params).leaves.values():
            decay = f"{leaf.group['weight_decay']:g}"
            rows.append(
                (leaf.name, str(list(leaf.shape)), leaf.group["rule"], str(leaf.seen_as), decay)
            )
        return table(rows)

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

    rule: For every leaf or, with a partner, for the hidden matrices. Its `lr`, like the partner's,
        may be an optax schedule or a traced value.
    partner: For all other leaves, embeddings and the output layer among them.
    schedule: From the number of steps taken to a factor for each rule's `lr`, such as a
        `spanstep.schedule`.
    route: Gets each leaf's path, such as "params.Dense_0.kernel", and its shape and dtype. It
        returns None for the usual choice, "rule", "partner", another rule, or axes such as
        {"fan_out": -1, "stack": [0]}, along which `rule` then takes the leaf.
    decay_mask: False for the leaves that get no weight decay: a prefix of the tree, or a function
        from the tree to one.

    The other options are those of `spanstep.Optimizer` and its `add_group`. Threads are XLA's.
    """
    own, precision = split(options)
    trial = Optimizer(**own)  # Reports a bad option now, and not from within XLA.
    for each in (rule,) if partner is None else (rule, partner):
        trial._core.add_groups(encoded(_fixed_options(each) | precision), None)
    settings = _Settings(rule, partner, schedule, route, decay_mask, own, precision)
    transformation = Transformation(settings.init, settings.update)
    transformation._settings = settings
    return transformation


def _varies(rate: Any) -> bool:
    return callable(rate) or isinstance(rate, jax.Array)


def _fixed_options(rule: Rule) -> dict[str, Any]:
    """A rate that varies is an operand of the call, so that no value needs its own compilation."""
    options = group_options(rule)
    if isinstance(options["lr"], Schedule):
        raise TypeError("a spanstep.schedule is a factor for lr: give it as schedule=")
    options |= {"lr": 1} if _varies(options["lr"]) else {}
    for name, value in options.items():
        if callable(value) or isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} is traced or a schedule, but only lr may be; "
                "with optax.inject_hyperparams, name it in static_args"
            )
    return options


class _Plan(NamedTuple):
    structure: Any
    leaves: dict[int, _xla.Leaf]  # By their places in the tree. Integers and empty ones have none.
    rules: list[Rule]  # By `Leaf.rule`.


@dataclass(eq=False)
class _Settings:
    rule: Rule
    partner: Rule | None
    schedule: Callable[[Any], Any] | None
    route: Route | None
    decay_mask: Any
    options: dict[str, Any]
    precision: dict[str, Any]
    _plans: dict[Any, _Plan] = field(default_factory=dict)  # For calls outside `jit`.

    def plan(self, params: Tree, tensors: Mapping[str, Any] | None = None) -> _Plan:
        layers, plan = _layers.Layers(params), _Plan(jax.tree.structure(params), {}, [])
        is_function = callable(self.decay_mask) and all(
            map(callable, jax.tree.leaves(self.decay_mask) or [None])
        )
        mask = self.decay_mask(params) if is_function else self.decay_mask
        decays = jax.tree.leaves(
            jax.tree.map(lambda on, part: [bool(on)] * len(jax.tree.leaves(part)), mask, params)
        )
        for index, (name, like) in enumerate(layers.leaves.items()):
            if not jnp.issubdtype(like.dtype, jnp.inexact) or not all(like.shape):
                continue
            rule, choices = self._route(name, like, layers)
            if not any(rule is known for known in plan.rules):
                plan.rules.append(rule)
            decay = {} if decays[index] else {"weight_decay": 0}
            group = _fixed_options(rule) | self.precision | decay
            number = [rule is known for known in plan.rules].index(True)
            if group.get("state_dtype") == "i8" and not rule.needs_matrices:
                choices = [{}]  # Its blocks then follow the leaf's memory, which spares a copy.
            # Where the axes shape the state, as Adafactor's do, a stored state tells them.
            leaves = (_xla.Leaf(name, like, group, number, axes) for axes in choices)
            first = next(leaves)
            is_fresh = tensors is None or first.fits(tensors)
            plan.leaves[index] = (
                first if is_fresh else next((leaf for leaf in leaves if leaf.fits(tensors)), first)
            )
        return plan

    def _route(self, name: str, like: Any, layers: _layers.Layers) -> tuple[Rule, list[Axes]]:
        choice = None if self.route is None else self.route(name, like)
        if isinstance(choice, Mapping) and set(choice) <= set(Axes.__annotations__):
            return self.rule, [{"fan_out": -1, **choice}]
        if choice is None:
            choice = "rule" if self.partner is None or layers.is_hidden(name) else "partner"
        rule = self.rule if choice == "rule" else self.partner if choice == "partner" else choice
        if not isinstance(rule, Rule):
            raise ValueError(
                f'route returned {choice!r} for "{name}", but must return None, "rule", a rule, '
                'a dict of fan_out and stack or, if there is a partner, "partner"'
            )
        axes = layers.axes_of(name, is_needed=rule.needs_matrices, is_named=self.partner is None)
        return rule, [axes, *_layers.all_axes(len(like.shape))]

    def init(self, params: Tree) -> State:
        leaves = self.plan(params).leaves.values()
        tensors = {
            leaf.name: {label: jnp.zeros(*form) for label, form in leaf.state.items()}
            for leaf in leaves
            if leaf.state
        }
        # optax.tree_map_params gives a stand-in, and maps over what is kept in its place.
        is_stand_in = type(params).__name__ == "_ParamsPlaceholder"
        return State(
            jnp.zeros((), "int32"),
            jnp.zeros((), bool),
            jnp.zeros((), "float32"),
            params if is_stand_in else tensors,
        )

    def _known_plan(self, params: Tree, state: State) -> _Plan:
        arrays, structure = jax.tree.flatten((params, state.tensors))
        key = structure, *((jnp.shape(array), jnp.result_type(array)) for array in arrays)
        if key not in self._plans:
            self._plans[key] = self.plan(params, state.tensors)
        return self._plans[key]

    def update(
        self, grads: Tree, state: State, params: Tree = None, **_: Any
    ) -> tuple[Tree, State]:
        if params is None:
            raise ValueError("spanstep needs the weights: call update(grads, state, params)")
        structure, leaves, rules = self._known_plan(params, state)
        arrays, gradients = jax.tree.leaves(params), structure.flatten_up_to(grads)
        for index, leaf in leaves.items():
            shape = None if gradients[index] is None else jnp.shape(gradients[index])
            if shape != leaf.shape:
                raise ValueError(
                    f'gradient of "{leaf.name}": its shape is {shape}, '
                    f"but the weights' is {leaf.shape}"
                )
        native = self.schedule.settings if isinstance(self.schedule, Schedule) else b""
        scale = 1.0 if self.schedule is None or native else self.schedule(state.steps)
        rates = [vars(rule)["lr"] for rule in rules]
        rates = [
            rate(state.steps) if callable(rate) else rate if _varies(rate) else 1.0
            for rate in rates
        ]
        operands = [
            (arrays[index], gradients[index], *leaf.tensors_in(state.tensors))
            for index, leaf in leaves.items()
        ]
        call = _xla.Call(
            tuple(leaves.values()), encoded(self.options), self.options.get("threads", 0), native
        )
        steps, applied, norm, results = _xla.step(call, state.steps, scale, rates, operands)
        updates = [
            None if index in leaves else jnp.zeros_like(array) for index, array in enumerate(arrays)
        ]
        tensors = {}
        for (index, leaf), (change, *own) in zip(leaves.items(), results, strict=True):
            updates[index] = change
            if leaf.state:
                tensors[leaf.name] = dict(zip(leaf.state, own, strict=True))
        return structure.unflatten(updates), State(steps, applied, norm, tensors)

    def average(self, state: State, params: Tree) -> Tree:
        structure, leaves, _ = self._known_plan(params, state)
        leaves = {index: leaf for index, leaf in leaves.items() if has_average(leaf.group)}
        if not leaves:
            raise ValueError(
                "there is no average, as no rule has average_decay or is schedule-free"
            )
        arrays = jax.tree.leaves(params)
        operands = [
            (arrays[index], *leaf.tensors_in(state.tensors)) for index, leaf in leaves.items()
        ]
        call = _xla.Call(tuple(leaves.values()), encoded(self.options), 0, b"")
        for index, average in zip(leaves, _xla.average(call, state.steps, operands), strict=True):
            arrays[index] = average
        return structure.unflatten(arrays)
