"""The registry of groups and parameters."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._buffers import Array, Floats, Object, Path, array_like, readable, writable
from ._options import Recipe, Rule, encoded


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


class Optimizer(Object):
    """Steps arrays in place, and keeps those that are bound alive. Parameters go by their names.

    The options are check_finite, max_grad_norm, seed, threads and isa.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__("optimizer", *_core.optimizer_create(encoded(options)))
        self._ids: dict[str, int] = {}
        self._bound: dict[tuple[str, str], _core.Buffer | tuple[_core.Buffer, ...] | None] = {}
        self._read_only: set[str] = set()  # The parameters whose gradients are.
        self.last_report = StepReport()

    def set_options(self, **options: Any) -> None:
        """Options that are left out keep their values."""
        self._call("set_options", encoded(options))

    def add_group(self, rule: Rule, **precision: str) -> int:
        """`precision` may have state_dtype and half_weights."""
        if not isinstance(rule, Rule):
            raise TypeError(f"a group needs a rule such as spanstep.AdamW(), not {rule!r}")
        return int(
            self._call("add_group", encoded({"rule": rule.name, **vars(rule), **precision}))[0]
        )

    def add_recipe(self, recipe: Recipe, **precision: str) -> RecipeGroups:
        """Adds the two groups of a class in spanstep.recipes."""
        if not isinstance(recipe, Recipe):
            raise TypeError(f"a recipe is an object of a class in spanstep.recipes, not {recipe!r}")
        return RecipeGroups(
            *self._call("add_recipe", encoded({"recipe": recipe.name, **vars(recipe), **precision}))
        )

    def set_rule(self, group: int, **options: Any) -> None:
        """Changes some of a group's options, such as `lr`."""
        self._call("set_rule", group, encoded(options))

    def add(
        self,
        group: int,
        name: str,
        weights: Array,
        gradient: Array = None,
        **axes: int | Sequence[int],
    ) -> None:
        """Registers writable weights of rank 0 to 8.

        `axes` may name `fan_out`, which is axis 0 by default, and `stack`. The rest are fan-in.
        """
        buffer = writable(weights, f'weights of "{name}"')
        with self._lock:
            if gradient is not None:
                # A parameter cannot be taken back, so the gradient is tried on a stateless one.
                trial = Optimizer()
                group_of_trial = trial._call("add_group", b'{"rule": "sgd"}')[0]
                trial._register(group_of_trial, name, buffer, axes)
                trial.set_grad(name, gradient)
            self._register(group, name, buffer, axes)
            self.set_grad(name, gradient)

    def declare(self, group: int, name: str, like: Array, **axes: int | Sequence[int]) -> None:
        """Registers a parameter by the shape and type of an array, for `updates`."""
        buffer = readable(like, f'weights of "{name}"')
        buffer.is_bound = False
        with self._lock:
            self._register(group, name, buffer, axes)

    def set_grad(self, name: str, gradient: Array) -> None:
        """Binds a gradient until it is set again. With None, the parameter stands still."""
        with self._lock:
            self._bind(name, "grad", None if gradient is None else self._gradient(name, gradient))
            self._note_access(name, gradient)

    def set_grad_rows(self, name: str, rows: Array, values: Array) -> None:
        """Binds a gradient for some rows of a table, which may repeat. `rows` is copied."""
        listed = np.array(rows).astype(np.int64, casting="safe" if len(rows) else "unsafe")
        buffers = readable(listed, "rows"), self._gradient(name, values)
        if listed.ndim != 1 or buffers[1].shape[:1] != [listed.size]:
            shapes = f"rows has the shape {listed.shape}, but values {buffers[1].shape}"
            raise ValueError(f'gradient of "{name}": {shapes}')
        with self._lock:
            self._call("set_grad_rows", self._id(name), *buffers)
            self._bound[name, "grad"] = buffers
            self._note_access(name, values)

    def set_weights(self, name: str, weights: Array) -> None:
        """Rebinds the weights to another array of the same shape and type."""
        with self._lock:
            self._bind(name, "weights", writable(weights, f'weights of "{name}"'))

    def step(self, *, lr_scale: float = 1, grad_scale: float = 1) -> StepReport:
        """Steps every parameter that has a gradient."""
        with self._lock:
            applied, norm, culprit = self._call("step", lr_scale, grad_scale)[0]
            self.last_report = StepReport(
                applied, None if norm == -1 else norm, culprit, *self._call("stepped")
            )
            return self.last_report

    def updates(
        self, weights: Mapping[str, Array], gradients: Mapping[str, Array], **scales: float
    ) -> dict[str, Floats]:
        """Takes a step for immutable arrays, and returns what to add to the weights.

        If the guard refuses it, those are zeros: see `last_report`. `scales` are those of `step`.
        """
        with self._lock:
            changes: dict[str, Floats] = {}
            chosen = {name: weights[name] for name in gradients}
            taken = {self._gradient(name, array).address for name, array in gradients.items()}
            with self._lent(chosen, taken) as buffers:
                try:
                    for name, gradient in gradients.items():
                        changes[name] = array_like(buffers[name])
                        self.set_grad(name, gradient)
                        self._bind(name, "output", writable(changes[name], "output"))
                    if not self.step(**scales).applied:
                        for change in changes.values():
                            change.fill(0)
                finally:
                    for name in changes:
                        self.set_grad(name, None)
                        self._bind(name, "output", None)
            return changes

    def average(self, name: str, out: Array, *, weights: Array = None) -> None:
        """Writes the weights to evaluate, under `average_decay` or a schedule-free rule.

        For a parameter from `declare`, pass its `weights`.
        """
        with self._lent({} if weights is None else {name: weights}, set()):
            self._call("average_array", self._id(name), writable(out, "out"))

    def zero_grad(self) -> None:
        """Fills every bound gradient with zeros."""
        with self._lock:
            if self._read_only:
                raise ValueError(f'gradient of "{min(self._read_only)}": it is read-only')
            self._call("zero_grad")

    def save(
        self,
        path: Path,
        *,
        weights: bool | Mapping[str, Array] = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Replaces the file in one go by a checkpoint, which is safetensors.

        `weights` may be true, or the arrays of the parameters from `declare`.
        """
        options = {"weights": bool(weights), "metadata": dict(metadata or {})}
        with self._lent(weights if isinstance(weights, Mapping) else {}, set()):
            self._call("save_with", os.fsencode(path), encoded(options))

    def load(self, path: Path, **options: bool) -> dict[str, Any]:
        """The options are weights, partial and keep_options.

        The report has loaded, left_out, changed and metadata.
        """
        with self._lock:
            self._call("load_with", os.fsencode(path), encoded(options))
            return dict(json.loads(*self._call("load_report")))

    def describe(self) -> dict[str, Any]:
        """The instruction set, options, groups and parameters."""
        return dict(json.loads(*self._call("describe")))

    def _id(self, name: str) -> int:
        if name not in self._ids:
            raise KeyError(f'no parameter is named "{name}"')
        return self._ids[name]

    def _register(
        self, group: int, name: str, buffer: _core.Buffer, axes: Mapping[str, Any]
    ) -> None:
        self._ids[name] = self._call("add_array", group, name.encode(), buffer, encoded(axes))[0]
        self._bound[name, "weights"] = buffer if buffer.is_bound else None

    def _bind(self, name: str, role: str, buffer: _core.Buffer | None) -> None:
        self._call(f"set_{role}_array", self._id(name), buffer)
        self._bound[name, role] = buffer

    @contextmanager
    def _lent(
        self, weights: Mapping[str, Array], taken: set[int]
    ) -> Iterator[dict[str, _core.Buffer]]:
        """Binds immutable weights for a call that only reads them."""
        buffers: dict[str, _core.Buffer] = {}
        with self._lock:
            try:
                for name, array in weights.items():
                    self._id(name)
                    if self._bound[name, "weights"] is not None:
                        raise ValueError(f'"{name}" is stepped in place; register it by declare')
                    buffer = readable(array, f'weights of "{name}"')
                    # Such arrays may share memory without being tied, which the library refuses.
                    if buffer.address in taken or 0 in buffer.strides:
                        buffer = readable(np.array(array, order="C"), f'weights of "{name}"')
                    taken.add(buffer.address)
                    self._bind(name, "weights", buffer)
                    buffers[name] = buffer
                yield buffers
            finally:
                for name in buffers:
                    self._bind(name, "weights", None)

    def _note_access(self, name: str, gradient: Array) -> None:
        self._read_only.discard(name)
        try:
            if gradient is not None:
                writable(gradient, "gradient")
        except ValueError:
            self._read_only.add(name)

    @staticmethod
    def _gradient(name: str, gradient: Array) -> _core.Buffer:
        return readable(gradient, f'gradient of "{name}"')
