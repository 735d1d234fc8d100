"""The registry of groups and parameters."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._buffers import Array, Floats, Path, array_like, phantom, raw, readable, writable
from ._keywords import Axes, LoadOptions, OptimizerOptions, Precision, StepOptions
from ._options import Recipe, Rule, encoded, group_options
from ._parameters import Binding, Parameter, Parameters, subject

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


class Optimizer(Parameters):
    """Steps arrays in place, and keeps those that are bound alive. Parameters go by their names.

    check_finite: Skips a step in which a gradient holds NaN or Inf. On by default.
    max_grad_norm: Scales all gradients so that their joint norm is at most this.
    seed: Of stochastic rounding.
    threads: 0 is one for each core that the process may use, and 1 keeps to the calling thread.
    isa: The instruction set. By default, the best that this CPU has.
    """

    def __init__(self, **options: Unpack[OptimizerOptions]) -> None:
        super().__init__()
        self._last: list[Any] = [None]  # The last step's changes, and then its report if it ended.
        self.set_options(**options)

    def set_options(self, **options: Unpack[OptimizerOptions]) -> None:
        """Options that are left out keep their values."""
        with self._lock:
            self._core.set_options(encoded(options))

    def add_group(self, rule: Rule, **precision: Unpack[Precision]) -> int:
        """Returns the number of a new group, whose parameters take this rule.

        state_dtype: "bf16" halves the moments, and "i8" quarters those of AdamW and Muon.
        half_weights: How 16-bit weights keep small changes: "master_copy" or "stochastic".
        """
        with self._lock:
            return int(self._core.add_groups(encoded({**group_options(rule), **precision}), None))

    def add_groups(self, rule: Rule, partner: Rule, **precision: Unpack[Precision]) -> RecipeGroups:
        """Adds two groups: a matrix rule, such as Muon, and the partner that takes all else."""
        both = (encoded({**group_options(each), **precision}) for each in (rule, partner))
        with self._lock:
            return RecipeGroups(matrix := self._core.add_groups(*both), matrix + 1)

    def add_recipe(self, recipe: Recipe, **precision: Unpack[Precision]) -> RecipeGroups:
        """The same with the two rules of a class in spanstep.recipes."""
        if not isinstance(recipe, Recipe):
            raise TypeError(f"a recipe is an object of a class in spanstep.recipes, not {recipe!r}")
        options = encoded({"recipe": recipe.name, **vars(recipe), **precision})
        with self._lock:
            return RecipeGroups(matrix := self._core.add_recipe(options), matrix + 1)

    def set_rule(self, group: int, **options: Any) -> None:
        """Changes some of a group's options, such as `lr`."""
        with self._lock:
            self._core.set_rule(group, encoded(options))

    def add(
        self,
        group: int | RecipeGroups,
        name: str,
        weights: Array,
        gradient: Array = None,
        **axes: Unpack[Axes],
    ) -> None:
        """Registers writable weights of rank 0 to 8. A pair of groups stands for its `matrix`.

        fan_out: The axes of the outputs, by default 0. For [in, out] or HWIO it is -1.
        stack: The axes along which separate matrices lie. All other axes are fan-in.
        """
        buffer = writable(weights, subject(name, "weights"))
        param = Parameter(name, _number_of(group), axes, buffer)
        param.weights = Binding(buffer)
        param.grad = param.as_gradient(gradient)
        with self._lock:
            self._register(param, buffer)

    def declare(
        self, group: int | RecipeGroups, name: str, like: Array, **axes: Unpack[Axes]
    ) -> None:
        """Registers a parameter by the shape and type of an array, for `updates`."""
        buffer = readable(like, subject(name, "weights"))
        with self._lock:
            self._register(Parameter(name, _number_of(group), axes, buffer), buffer)

    def remove(self, name: str) -> None:
        """Frees a parameter's state and its name, and lets go of its arrays."""
        with self._lock:
            self._core.remove(self._params, self._param(name))
            self._movable.pop(name, None)

    def reset(self, name: str) -> None:
        """Gives a parameter the state and the step count of a new run."""
        with self._lock:
            self._core.reset(self._param(name))

    def set_grad(self, name: str, gradient: Array) -> None:
        """Binds a gradient until it is set again. With None, the parameter stands still."""
        with self._lock:
            self._follow("weights", only=(param := self._param(name)))
            self._bind(param, "grad", param.as_gradient(gradient))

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
            self._bind(
                self._param(name),
                "grad",
                Binding(buffer, readable(listed.astype(np.int64), "rows")),
            )

    def set_weights(self, name: str, weights: Array) -> None:
        """Rebinds the weights to another array of the same shape and type."""
        with self._lock:
            self._bind(
                self._param(name), "weights", Binding(writable(weights, subject(name, "weights")))
            )

    def step(
        self, *, lr_scale: float = 1, grad_scale: float = 1, collect_stats: bool = False
    ) -> StepReport:
        """Steps every parameter that has a gradient.

        lr_scale: Multiplies every group's `lr`. A schedule goes here.
        grad_scale: Multiplies the gradients as they are read, say by 1 / loss scale.
        collect_stats: Measures what `stats` returns, in a slower step.
        """
        with self._lock:
            self._last = [None]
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

        For 16-bit weights the sum is exact in their own type, and small steps add up in the state.
        If the guard refuses it, those are zeros: see `last_report`. `scales` are those of `step`.
        """
        with self._lock:
            self._last = [None]
            given = {name: readable(g, subject(name, "grad")) for name, g in gradients.items()}
            taken = [buffer.address for buffer in given.values()]
            held = self._lend({name: weights[name] for name in given}, taken)
            changes, lent = {}, []
            for name, (number, buffer) in zip(given, held, strict=True):
                self._bind(self._params[name], "grad", Binding())
                changes[name] = array_like(buffer)
                lent.append((number, buffer, given[name], writable(changes[name], "out")))
            if not self._step(lent, changes, **scales).applied:
                for change in changes.values():
                    change.fill(0)
            return changes

    @property
    def last_report(self) -> StepReport:
        """Of the last `step` or `updates`. If that was interrupted, it tells whether it stepped."""
        last = self._last
        return StepReport(*last[1]) if len(last) > 1 else StepReport()

    @property
    def last_updates(self) -> dict[str, Floats] | None:
        """The changes of the last step, if `updates` took it, even if it could not return them."""
        with self._lock:
            return self._last[0] if self.last_report.applied else None

    def stats(self, name: str) -> ParamStats:
        """From the last step with `collect_stats` that moved the parameter."""
        with self._lock:
            return ParamStats(*self._core.stats(self._param(name)))

    def average(self, name: str, out: Array, *, weights: Array = None) -> None:
        """Writes the weights to evaluate, under `average_decay` or a schedule-free rule.

        For a parameter from `declare`, pass its `weights`.
        """
        target = writable(out, "out")
        with self._lock:
            self._follow("weights", only=(param := self._param(name)))
            lent = self._lend(self._without_bound({} if weights is None else {name: weights}))
            target.will_change()
            self._core.average(lent, param, target)

    def zero_grad(self) -> None:
        """Fills every bound gradient with zeros."""
        with self._lock:
            self._follow("weights", "grad")
            for param in self._params.values():
                if refusal := getattr(param.grad.buffer, "refusal", None):
                    raise ValueError(f"{param.subject('grad')}: {refusal}")
            self._will_change("grad")
            self._core.zero_grad()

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
        self._save(os.fsencode(path), weights, metadata)

    def save_bytes(
        self,
        *,
        weights: bool | Mapping[str, Array] = False,
        metadata: Mapping[str, str] | None = None,
    ) -> bytes:
        """What `save` would write."""
        return self._save(None, weights, metadata)

    def load(self, path: Path, **options: Unpack[LoadOptions]) -> dict[str, Any]:
        """Restores a checkpoint. The report has loaded, weights, left_out, changed and metadata.

        weights: By default they load if the file has them; False leaves them out. For parameters
            from `declare`, give a dict of the arrays. Those that are immutable are replaced in it.
        partial: Loads the parameters that match and reports the others, instead of refusing.
        keep_options: Keeps this optimizer's options and its groups', instead of the saved ones.
        """
        return self._load(os.fsencode(path), options)

    def load_bytes(self, stored: Array, **options: Unpack[LoadOptions]) -> dict[str, Any]:
        """`load`, from bytes or any other contiguous buffer."""
        return self._load(raw(stored), options)

    def describe(self) -> dict[str, Any]:
        """The instruction set, options, groups and parameters.

        A parameter's `seen_as` is the shape of the matrices that its rule works on.
        """
        with self._lock:
            return dict(json.loads(self._core.describe()))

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
                (each.name, each.group, each.axes, each.layout, each.weights.buffer, *each.grad)
                for each in self._params.values()
            ]
            return {
                "options": whole["options"],
                "groups": whole["groups"],
                "recipes": whole["matrix_groups"],
                "params": params,
                "checkpoint": self.save_bytes(),
            }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Optimizer.__init__(self, **state["options"])
        groups = [encoded(group) for group in state["groups"]]
        for number, group in enumerate(groups):
            if number - 1 not in state["recipes"]:
                self._core.add_groups(
                    group, groups[number + 1] if number in state["recipes"] else None
                )
        for name, group, axes, layout, weights, *gradient in state["params"]:
            if weights is not None and weights.refusal:
                raise ValueError(f"{subject(name, 'weights')}: {weights.refusal}")
            like = weights or phantom(*layout)
            param = Parameter(name, group, axes, like)
            param.weights = Binding(weights)
            self._register(param, like)
            self._bind(param, "grad", Binding(*gradient))
        self.load_bytes(state["checkpoint"], keep_options=True)

    def _step(
        self,
        lent: Iterable[Any],
        changes: dict[str, Floats] | None,
        *,
        lr_scale: float = 1,
        grad_scale: float = 1,
        collect_stats: bool = False,
        only: int | None = None,
        loan_lasts: bool = False,
    ) -> StepReport:
        if self._movable:
            self._follow("weights", "grad")
            self._will_change("weights", stepping=True)
        self._last = [changes]
        self._core.step(
            lent,
            only,
            float(lr_scale),
            float(grad_scale),
            bool(collect_stats),
            loan_lasts,
            self._last,
        )
        return self.last_report

    def _save(
        self, path: bytes | None, weights: object, metadata: Mapping[str, str] | None
    ) -> bytes:
        for key, value in (metadata or {}).items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise ValueError(f"save: the metadata's {key!r} is {value!r}, but must be a string")
        with self._lock:
            if weights:
                self._follow("weights")
            lent = self._lend(self._without_bound(weights))
            stored: bytes = self._core.save(lent, path, bool(weights), dict(metadata or {}))
            return stored

    def _load(self, source: object, options: LoadOptions) -> dict[str, Any]:
        weights = options.get("weights")
        if isinstance(weights, Mapping):
            options = {**options, "weights": True}
        with self._lock:
            self._follow("weights", "grad")
            lent, copies = [], {}
            for name, array in self._without_bound(weights).items():
                param = self._declared(name)
                if readable(array, param.subject("weights")).refusal and isinstance(
                    weights, MutableMapping
                ):
                    array = copies[name] = np.array(array)
                lent.append((param.id, buffer := writable(array, param.subject("weights"))))
                buffer.will_change()
            report = dict(json.loads(self._core.load(lent, source, encoded(options))))
            if report["weights"]:
                self._will_change("weights")
            if isinstance(weights, MutableMapping):
                for name, copy in copies.items():
                    library = getattr(weights[name], "__array_namespace__", lambda: np)()
                    weights[name] = library.asarray(copy)
            return report


def _number_of(group: int | RecipeGroups) -> int:
    return group.matrix if isinstance(group, RecipeGroups) else group
