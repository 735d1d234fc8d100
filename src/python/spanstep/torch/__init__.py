"""The rules as an optimizer of PyTorch, for tensors on the CPU.

opt = spanstep.torch.Optimizer(model, spanstep.Muon(lr=0.02), partner=spanstep.AdamW(lr=3e-4))
print(opt.describe())
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from .._keywords import HostOptions, split
from .._optimizer import StepReport
from .._options import Rule, group_options, table
from . import _groups, _layers
from ._backward import BackwardSteps, unhook
from ._engine import CHECKPOINT, Engine
from ._evaluation import Evaluation
from ._groups import Group

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Optimizer"]


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """A `torch.optim.Optimizer`, whose `state` has PyTorch's names and is stepped in place.

    params: A model; or parameters or groups, as in PyTorch. A group may have its own "rule", the
        "fan_out" and "stack" of `spanstep.Optimizer.add`, and "state_dtype" and "half_weights".
    rule: For all parameters or, with a partner, for the model's hidden matrices. Its options, such
        as "lr", are keys of the group. "betas" stands for beta1 and beta2, or for the momentum.
    partner: For embeddings, the output layer, norms, biases and layers of an unknown kind.
    step_in_backward: Steps each parameter as soon as its gradient is whole, and frees that.

    The other options are those of `spanstep.Optimizer` and its `add_group`. By default it has as
    many threads as PyTorch.
    """

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        rule: Rule,
        *,
        partner: Rule | None = None,
        step_in_backward: bool = False,
        **options: Unpack[HostOptions],
    ) -> None:
        own, precision = split(options)
        is_model = isinstance(params, torch.nn.Module) and not isinstance(
            params, torch.nn.ParameterList
        )
        if partner is not None and not is_model:
            raise ValueError('a partner needs the model itself; or give each group its "rule"')
        defaults = group_options(rule) | precision
        groups = _layers.groups_of(params, rule, partner) if is_model else params
        self._start(own, step_in_backward, params if is_model else None)
        super().__init__(groups, defaults | {"betas": _groups.betas_of(defaults)})

    def _start(self, options: dict[str, Any], step_in_backward: bool, model: Any = None) -> None:
        self._engine, self._report = Engine(options), StepReport()
        self._evaluation = Evaluation(self, model)
        self._backward = BackwardSteps(self, model) if step_in_backward else None

    def add_param_group(self, param_group: Group) -> None:
        """Its options default to those of its own rule, if it has one."""
        group = _groups.completed(param_group, self.defaults)
        inherited = self.defaults.keys() - group.keys()
        param_group.update(group)  # As in PyTorch, the caller's own dict becomes the group.
        super().add_param_group(param_group)
        for key in inherited:  # They are the default rule's.
            del param_group[key]
        self._engine.follow(self.param_groups, self.state)
        self._evaluation.watch()
        unhook(param_group["params"])
        if self._backward:
            self._backward.watch()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps the parameters with a gradient, unless the guard refuses: see `last_report`."""
        has_warned, self._report = self._report.bad_param is not None, StepReport()
        self._evaluation.before_step()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._report = self._backward.finish() if self._backward else self._engine.step(self)
        except KeyboardInterrupt:
            self._report = self._engine.core.last_report
            raise
        if self._report.bad_param is not None and not has_warned:
            warnings.warn(
                f'the gradient of "{self._report.bad_param}" holds NaN, Inf or a value whose '
                "square overflows; spanstep skips steps for as long as that lasts",
                RuntimeWarning,
                stacklevel=3,
            )
        return loss

    @property
    def last_report(self) -> StepReport:
        """Whether the last step was applied, and the gradients' norm."""
        return self._report

    def eval(self) -> None:
        """Puts the averages into the model, under `average_decay` or a schedule-free rule."""
        self._evaluation.enter("eval")

    def train(self) -> None:
        """Puts the training weights back. Until then, a step after `eval` is an error."""
        self._evaluation.leave()

    def average(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of the weights that `eval` would give the parameter."""
        return self._evaluation.average(param)

    def describe(self) -> str:
        """A table of each parameter's name, shape and rule, and the matrices that it sees."""
        rows = [("parameter", "shape", "rule", "seen as", "decay")]
        for number, group in enumerate(self.param_groups):
            for place, param in enumerate(group["params"]):
                name = _groups.name_of(group, number, place)
                layout, _ = _groups.layout_of(group, place, name, self.state.get(param, {}))
                decay = f"{group['weight_decay']:g}" if param.requires_grad else "frozen"
                shape, seen_as = str(list(param.shape)), str(layout["shape"])
                rows.append((name, shape, group["rule"], seen_as, decay))
        return table(rows)

    def state_dict(self) -> dict[str, Any]:
        """It copies no state, and torch.optim's optimizer for the same rule can load it."""
        self._engine.prune(self)
        self._engine.follow(self.param_groups, self.state)
        self._evaluation.before_save()
        packed: dict[str, Any] = super().state_dict()
        packed["param_groups"] = [_groups.exported(group) for group in packed["param_groups"]]
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes torch.optim's too. It restores the groups' options, but not the constructor's."""

        def shield(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            # PyTorch would cast every tensor that it finds to its parameter's type.
            return {**given, "state": {key: _Shielded(own) for key, own in given["state"].items()}}

        with self.register_load_state_dict_pre_hook(shield):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._engine.prune(self)
        self._engine.follow(self.param_groups, self.state)
        own = {"options": self._engine.options, "step_in_backward": self._backward is not None}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too. Nothing changes until the new engine is whole."""
        state, is_new = dict(state), "options" in state
        if is_new:
            self._start(state.pop("options"), state.pop("step_in_backward", False))
        groups = state["param_groups"]
        pairs = zip(groups, groups if is_new else self.param_groups, strict=True)
        groups[:] = [_groups.imported(saved, own) for saved, own in pairs]
        tensors = {key: dict(getattr(own, "tensors", own)) for key, own in state["state"].items()}
        engine = Engine(self._engine.options)
        state["state"] = engine.restore(groups, tensors, tensors.pop(CHECKPOINT, None))
        super().__setstate__({**state, "_engine": engine})
        self._evaluation.after_load()
        if self._backward:
            self._backward.forget()
            self._backward.watch()


class _Shielded:
    def __init__(self, tensors: dict[str, Any]) -> None:
        self.tensors = tensors
