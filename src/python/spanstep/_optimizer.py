"""The registry of groups and parameters."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import _core
from ._bindings import Binding, Bindings, subject
from ._buffers import Array, Buffer, Floats, Path, array_like, phantom, raw, readable, writable
from ._keywords import Axes, LoadOptions, OptimizerOptions, Precision, StepOptions
from ._options import Recipe, Rule, encoded, group_options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RecipeGroups(NamedTuple):
    """Add to `matrix`, which passes on what is no matrix; but embeddings and heads to `partner`."""

    matrix: int
    partner: int


class StepReport(NamedTuple):
    """If the guard refused a gradient, `applied` is false, and nothing has changed."""

    applied: bool = False
    grad_norm: float | None = None
    bad_param: str | None = None
    stepped: int = 0


class ParamStats(NamedTuple):
    """Of one parameter in one step. The update is the whole change, decay included.

    `grad_norm` is before clipping, and `update_ratio` is the update's norm over the weights'.
    """

    grad_norm: float
    update_rms: float
    update_ratio: float


class Optimizer(Bindings):
    """Steps arrays in place, and keeps those that are bound alive. Parameters go by their names.

    check_finite: Skips a step in which a gradient holds NaN or Inf. On by default.
    max_grad_norm: Scales all gradients so that their joint norm is at most this.
    seed: Of stochastic rounding.
    threads: 0 is OpenMP's default, and 1 keeps to the calling thread.
    isa: The instruction set. By default, the best that this CPU has.
    """

    def __init__(self, **options: Unpack[OptimizerOptions]) -> None:
        super().__init__(*_core.optimizer_create(encoded(options)))
        self._recipes: dict[int, bytes] = {}  # By their matrix groups.
        self._last: dict[str, tuple[Any, ...]] = {}  # What the last step recorded.

    def set_options(self, **options: Unpack[OptimizerOptions]) -> None:
        """Options that are left out keep their values."""
        self._call("set_options", encoded(options))

    def add_group(self, rule: Rule, **precision: Unpack[Precision]) -> int:
        """Returns the number of a new group, whose parameters take this rule.

        state_dtype: "bf16" halves the moments, which are then rounded stochastically.
        half_weights: How 16-bit weights keep small changes: "master_copy" or "stochastic".
        """
        return int(self._call("add_group", encoded({**group_options(rule), **precision}))[0])

    def add_recipe(self, recipe: Recipe, **precision: Unpack[Precision]) -> RecipeGroups:
        """Adds the two groups of a class in spanstep.recipes."""
        if not isinstance(recipe, Recipe):
            raise TypeError(f"a recipe is an object of a class in spanstep.recipes, not {recipe!r}")
        return self._add_recipe(encoded({"recipe": recipe.name, **vars(recipe), **precision}))

    def set_rule(self, group: int, **options: Any) -> None:
        """Changes some of a group's options, such as `lr`."""
        self._call("set_rule", group, encoded(options))

    def add(
        self,
        group: int | RecipeGroups,
        name: str,
        weights: Array,
        gradient: Array = None,
        **axes: Unpack[Axes],
    ) -> None:
        """Registers writable weights of rank 0 to 8. A recipe's groups stand for its `matrix`.

        fan_out: The axes of the outputs, by default 0. For [in, out] or HWIO it is -1.
        stack: The axes along which separate matrices lie. All other axes are fan-in.
        """
        buffer = writable(weights, subject(name, "weights"))
        with self._lock:
            if gradient is not None:
                # A parameter cannot be taken back, so the gradient is tried on a stateless one.
                trial = Optimizer()
                group_of_trial = trial._call("add_group", b'{"rule": "sgd"}')[0]
                trial._register(group_of_trial, name, buffer, axes)
                trial.set_grad(name, gradient)
            self._register(_number_of(group), name, buffer, axes)
            self.set_grad(name, gradient)

    def declare(
        self, group: int | RecipeGroups, name: str, like: Array, **axes: Unpack[Axes]
    ) -> None:
        """Registers a parameter by the shape and type of an array, for `updates`."""
        buffer = readable(like, subject(name, "weights"))
        buffer.is_bound = False
        with self._lock:
            self._register(_number_of(group), name, buffer, axes)

    def set_grad(self, name: str, gradient: Array) -> None:
        """Binds a gradient until it is set again. With None, the parameter stands still."""
        with self._lock:
            self._follow("weights", only=name)
            self._bind_gradient(name, gradient)

    def set_grad_rows(self, name: str, rows: Array, values: Array) -> None:
        """Binds a gradient for some rows of a table, which may repeat. `rows` is copied."""
        role, listed = subject(name, "grad"), np.array(rows)
        if listed.size and listed.dtype.kind not in "iu":
            raise TypeError(
                f"{role}: rows must be whole numbers, not {listed.dtype}; "
                "for a mask, pass np.flatnonzero(mask)"
            )
        buffer = readable(values, role)
        if listed.ndim != 1 or buffer.shape[:1] != [listed.size]:
            raise ValueError(
                f"{role}: rows has the shape {listed.shape}, but values {buffer.shape}"
            )
        with self._lock:
            self._bind(name, "grad", Binding(buffer, readable(listed.astype(np.int64), "rows")))

    def set_weights(self, name: str, weights: Array) -> None:
        """Rebinds the weights to another array of the same shape and type."""
        with self._lock:
            self._bind(name, "weights", Binding(writable(weights, subject(name, "weights"))))

    def step(
        self, *, lr_scale: float = 1, grad_scale: float = 1, collect_stats: bool = False
    ) -> StepReport:
        """Steps every parameter that has a gradient.

        lr_scale: Multiplies every group's `lr`. A schedule goes here.
        grad_scale: Multiplies the gradients as they are read, say by 1 / loss scale.
        collect_stats: Measures what `stats` returns, in a slower step.
        """
        with self._lock:
            self._last.clear()
            return self._step(
                [], None, lr_scale=lr_scale, grad_scale=grad_scale, collect_stats=collect_stats
            )

    def updates(
        self,
        weights: Mapping[str, Array],
        gradients: Mapping[str, Array],
        **scales: Unpack[StepOptions],
    ) -> dict[str, Floats]:
        """Takes a step for immutable arrays, and returns what to add to the weights.

        If the guard refuses it, those are zeros: see `last_report`. `scales` are those of `step`.
        """
        with self._lock:
            self._last.clear()
            given = {name: readable(g, subject(name, "grad")) for name, g in gradients.items()}
            taken = [buffer.address for buffer in given.values()]
            buffers = self._lendable({name: weights[name] for name in given}, taken)
            changes = {name: array_like(buffer) for name, buffer in buffers.items()}
            lent = []
            for name, change in changes.items():
                self._bind(name, "grad", Binding())
                lent.append((self._id(name), buffers[name], given[name], writable(change, "out")))
            if not self._step(lent, changes, **scales).applied:
                for change in changes.values():
                    change.fill(0)
            return changes

    @property
    def last_report(self) -> StepReport:
        """Of the last `step` or `updates`. If that was interrupted, it tells whether it stepped."""
        if (last := self._last.get("step")) is None:
            return StepReport()
        _, (applied, norm, culprit), stepped = last
        return StepReport(applied, None if norm == -1 else norm, culprit, stepped)

    @property
    def last_updates(self) -> dict[str, Floats] | None:
        """The changes of the last step, if `updates` took it, even if it could not return them."""
        with self._lock:
            return self._last["step"][0] if self.last_report.applied else None

    def stats(self, name: str) -> ParamStats:
        """From the last step with `collect_stats` that moved the parameter."""
        return ParamStats(*self._call("get_stats", self._id(name))[0])

    def average(self, name: str, out: Array, *, weights: Array = None) -> None:
        """Writes the weights to evaluate, under `average_decay` or a schedule-free rule.

        For a parameter from `declare`, pass its `weights`.
        """
        target = writable(out, "out")
        with self._lock:
            lent = self._weights_to_read({} if weights is None else {name: weights}, name)
            target.will_change()
            self._call("average_array", self._id(name), target, lent=lent)

    def zero_grad(self) -> None:
        """Fills every bound gradient with zeros."""
        with self._lock:
            self._follow("weights", "grad")
            for (name, role), (binding,) in self._bound.items():
                if role == "grad" and binding.buffer is not None and binding.buffer.refusal:
                    raise ValueError(f"{subject(name, role)}: {binding.buffer.refusal}")
            self._will_change("grad")
            self._call("zero_grad")

    def save(
        self,
        path: Path,
        *,
        weights: bool | Mapping[str, Array] = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Replaces the file in one go by a checkpoint, which is safetensors.

        weights: True to store them too, or the arrays of the parameters from `declare`.
        metadata: Strings of your own, which the report of a load returns.
        """
        with self._lock:
            options, lent = self._to_save(weights, metadata)
            self._call("save_with", os.fsencode(path), options, lent=lent)

    def save_bytes(
        self,
        *,
        weights: bool | Mapping[str, Array] = False,
        metadata: Mapping[str, str] | None = None,
    ) -> bytes:
        """What `save` would write."""
        with self._lock:
            options, lent = self._to_save(weights, metadata)
            # Nothing else has seen this object yet, so it can be filled without a second copy.
            stored = bytes(self._call("checkpoint_bytes_with", options, lent=lent)[0])
            self._call("save_memory_with", *raw(stored), options, lent=lent)
            return stored

    def load(self, path: Path, **options: Unpack[LoadOptions]) -> dict[str, Any]:
        """Restores a checkpoint. The report has loaded, left_out, changed and metadata.

        weights: True to restore them too, or a dict with the arrays of the parameters from
            `declare`. Those that are immutable are replaced in the dict.
        partial: Loads the parameters that match and reports the others, instead of refusing.
        keep_options: Keeps this optimizer's options and its groups', instead of the saved ones.
        """
        return self._load("load_with", (os.fsencode(path),), options)

    def load_bytes(self, stored: Array, **options: Unpack[LoadOptions]) -> dict[str, Any]:
        """`load`, from bytes or any other contiguous buffer."""
        return self._load("load_memory", raw(stored), options)

    def describe(self) -> dict[str, Any]:
        """The instruction set, options, groups and parameters.

        A parameter's `seen_as` is the shape of the matrices that its rule works on.
        """
        return dict(json.loads(*self._call("describe")))

    def __repr__(self) -> str:
        whole = self.describe()
        lines = [f"spanstep.Optimizer on {whole['isa']}, with {whole['options']}"]
        for number, group in enumerate(whole["groups"]):
            shapes = [param["shape"] for param in whole["params"] if param["group"] == number]
            size = sum(int(np.prod(shape)) for shape in shapes)
            lines.append(
                f"  group {number}: {group['rule']}, lr {group['lr']:g}, "
                f"parameters {len(shapes):,}, weights {size:,}"
            )
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._follow("weights", "grad")
            whole = self.describe()
            params = [
                (name, *declaration, self._binding(name, "weights").buffer)
                + tuple(self._binding(name, "grad"))
                for name, (declaration, _) in self._params.items()
            ]
            return {
                "options": whole["options"],
                "groups": whole["groups"],
                "recipes": dict(self._recipes),
                "params": params,
                "checkpoint": self.save_bytes(),
            }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Optimizer.__init__(self, **state["options"])
        for number, group in enumerate(state["groups"]):
            if number in state["recipes"]:
                self._add_recipe(state["recipes"][number])
            elif number - 1 not in state["recipes"]:
                self._call("add_group", encoded(group))
            self.set_rule(number, **group)
        for name, group, axes, layout, weights, *gradient in state["params"]:
            if weights is not None and weights.refusal:
                raise ValueError(f"{subject(name, 'weights')}: {weights.refusal}")
            self._register(group, name, weights or phantom(*layout), axes)
            self._bind(name, "grad", Binding(*gradient))
        self.load_bytes(state["checkpoint"], keep_options=True)

    def _add_recipe(self, recipe: bytes) -> RecipeGroups:
        with self._lock:
            groups = RecipeGroups(*self._call("add_recipe", recipe))
            self._recipes[groups.matrix] = recipe
            return groups

    def _step(
        self,
        lent: Sequence[tuple[Any, ...]],
        changes: dict[str, Floats] | None,
        *,
        lr_scale: float = 1,
        grad_scale: float = 1,
        collect_stats: bool = False,
    ) -> StepReport:
        if self._movable:
            self._follow("weights", "grad")
            self._will_change("weights", stepping=True)
        options = lr_scale, grad_scale, int(collect_stats)
        self._call("step", *options, lent=lent, record=(self._last, "step", changes))
        return self.last_report

    def _weights_to_read(self, given: object, only: str | None = None) -> list[tuple[int, Buffer]]:
        self._follow("weights", only=only)
        return self._loan(self._lendable(self._without_bound(given), ()))

    def _to_save(
        self, weights: object, metadata: Mapping[str, str] | None
    ) -> tuple[bytes, list[tuple[int, Buffer]]]:
        options = encoded({"weights": bool(weights), "metadata": dict(metadata or {})})
        return options, self._weights_to_read(weights) if weights else []

    def _load(self, call: str, source: Sequence[object], options: LoadOptions) -> dict[str, Any]:
        weights = options.get("weights", False)
        if isinstance(weights, Mapping):
            options = {**options, "weights": True}
        with self._lock:
            self._follow("weights", "grad")
            buffers, copies = {}, {}
            for name, array in self._without_bound(weights).items():
                self._check_declared(name)
                buffers[name] = readable(array, subject(name, "weights"))
                if buffers[name].refusal and isinstance(weights, MutableMapping):
                    array = copies[name] = np.array(array)
                buffers[name] = writable(array, subject(name, "weights"))
                buffers[name].will_change()
            if options.get("weights"):
                self._will_change("weights")
            self._call(call, *source, encoded(options), lent=self._loan(buffers))
            if isinstance(weights, MutableMapping):
                for name, copy in copies.items():
                    library = getattr(weights[name], "__array_namespace__", lambda: np)()
                    weights[name] = library.asarray(copy)
            return dict(json.loads(*self._call("load_report")))


def _number_of(group: int | RecipeGroups) -> int:
    return group.matrix if isinstance(group, RecipeGroups) else group
