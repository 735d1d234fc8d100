"""The rules as an optimizer of PyTorch, for tensors on the CPU.

groups = [{"params": hidden, "rule": spanstep.Muon(lr=0.02)}, {"params": rest}]
opt = spanstep.torch.Optimizer(groups, spanstep.AdamW(lr=3e-4), max_grad_norm=1.0)
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.dlpack import to_dlpack

from . import _optimizer, rules
from ._buffers import raw
from ._keywords import Axes, HostOptions, Precision, split
from ._options import Rule, group_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Optimizer"]

Group = dict[str, Any]

_RULES = {kind.name: kind() for kind in (getattr(rules, name) for name in rules.__all__)}
_ALL_OPTIONS = {option for rule in _RULES.values() for option in vars(rule)}
_CHECKPOINT = "spanstep"  # Its key in the "state" of a state_dict.


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Steps each group by its own "rule", or else by `rule`.

    The rule's options, such as "lr", are keys of the group, and may change between steps. "betas"
    stands for beta1 and beta2, or for the momentum. A group may also have the "fan_out" and "stack"
    of `spanstep.Optimizer.add`, and its own "state_dtype" and "half_weights".

    The other options are those of `spanstep.Optimizer` and its `add_group`. By default it has as
    many threads as PyTorch.
    """

    def __init__(self, params: Iterable[Any], rule: Rule, **options: Unpack[HostOptions]) -> None:
        own, precision = split(options)
        self._engine = _Engine(own)
        defaults = group_options(rule) | precision
        super().__init__(params, defaults | {"betas": _betas_of(defaults)})

    def add_param_group(self, param_group: Group) -> None:
        """Its options default to those of its own rule, if it has one."""
        rule = param_group.get("rule", self.defaults["rule"])
        if rule == self.defaults["rule"]:
            base = {key: self.defaults[key] for key in _keys_of(rule)}
        else:
            base = group_options(_RULES.get(rule, rule) if isinstance(rule, str) else rule)
        if foreign := sorted(param_group.keys() & _ALL_OPTIONS - base.keys()):
            raise ValueError(f"{base['rule']} has no option {foreign[0]}")
        group = _among(self.defaults, Precision) | base | param_group | {"rule": base["rule"]}
        group.update(zip(_beta_keys(group), group.get("betas", ()), strict=False))
        group["betas"] = _betas_of(group)
        _Engine({}).follow_group(0, group)  # A trial, as a group cannot be taken back.
        inherited = self.defaults.keys() - group.keys()
        param_group.update(group)  # As in PyTorch, the caller's own dict becomes the group.
        super().add_param_group(param_group)
        for key in inherited:  # They are the default rule's.
            del param_group[key]
        self._engine.follow_group(len(self.param_groups) - 1, param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps the parameters with a gradient, unless the guard refuses: see `last_report`."""
        self._engine.core._last.clear()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._engine.follow(self.param_groups)
        self._register_new()
        self._engine.step(self.param_groups)
        return loss

    @property
    def last_report(self) -> _optimizer.StepReport:
        """Whether the last step was applied, and the gradients' norm."""
        return self._engine.core.last_report

    def average(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of the weights to evaluate, under `average_decay` or a schedule-free rule."""
        if not any(param is own for group in self.param_groups for own in group["params"]):
            raise ValueError("the tensor is not one of this optimizer's parameters")
        out = param.detach().clone()
        if (slot := self._engine.slots.get(id(param))) is not None:
            self._engine.core.average(slot.name, out, weights=param)
        return out

    def state_dict(self) -> dict[str, Any]:
        """Its "state" holds a whole checkpoint as one tensor of bytes, under "spanstep"."""
        self._engine.follow(self.param_groups)
        packed: dict[str, Any] = super().state_dict()
        packed["state"][_CHECKPOINT] = self._engine.saved()
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the groups' options too, but not those of the constructor."""
        if _CHECKPOINT not in state_dict["state"]:
            raise ValueError("this state_dict is not from a spanstep.torch.Optimizer")
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._engine.follow(self.param_groups)
        state = {**self.state, _CHECKPOINT: self._engine.saved()}
        return {**super().__getstate__(), "state": state, "options": self._engine.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too. Nothing changes until the new engine is whole."""
        state = dict(state)
        options = state.pop("options") if "options" in state else self._engine.options
        marks = state["state"] = defaultdict(dict, state["state"])
        engine = _Engine.restored(options, state["param_groups"], marks, marks.pop(_CHECKPOINT))
        super().__setstate__({**state, "_engine": engine})

    def _register_new(self) -> None:
        """A parameter gets state with its first gradient, so the model may be converted before.

        `self.state` has only its number. Deleting that resets it, as in PyTorch's optimizers.
        """
        marks, slots = self.state, self._engine.slots
        fresh = [
            (number, place, param)
            for number, group in enumerate(self.param_groups)
            for place, param in enumerate(group["params"])
            if not marks.get(param) and param.grad is not None
        ]
        if any(id(param) in slots for _, _, param in fresh):
            old = self._engine
            self._engine = _Engine.restored(old.options, self.param_groups, marks, old.saved())
        aligned: dict[object, torch.Tensor] = {}
        for number, place, param in fresh:
            if marks.get(param):  # It is listed twice.
                continue
            group = self.param_groups[number]
            names = group.get("param_names", ())
            name = names[place] if place < len(names) else f"group {number}, parameter {place}"
            _align(param, aligned)
            marks[param] = {"number": self._engine.add(number, group, name, param)}


class _Slot:
    """It keeps the tensor alive, so that its `id` stays its own."""

    def __init__(self, param: torch.Tensor, name: str, number: int, group: int) -> None:
        self.param, self.name, self.number, self.group = param, name, number, group


class _Engine:
    """The library's optimizer. It is lent the tensors for each call, and points to none between."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.core = options, _optimizer.Optimizer(**options)
        self.slots: dict[int, _Slot] = {}  # By the tensors' ids.
        self._sent: list[dict[str, Any]] = []  # The options that each group has in the library.
        self._threads = 0

    @classmethod
    def restored(
        cls,
        options: dict[str, Any],
        groups: list[Group],
        marks: dict[Any, dict[str, int]],
        saved: Mapping[str, Any],
    ) -> _Engine:
        """With the saved state of the parameters that are marked, whose numbers it renews."""
        engine, names = cls(options), json.loads(saved["names"])
        engine.follow(groups)
        renewed = {}
        aligned: dict[object, torch.Tensor] = {}
        for number, group in enumerate(groups):
            for param in group["params"]:
                if marks.get(param) and param not in renewed:
                    name = names[marks[param]["number"]]
                    _align(param, aligned)
                    renewed[param] = {"number": engine.add(number, group, name, param)}
        stored = saved["checkpoint"].cpu().numpy()
        for entry in engine.core.load_bytes(stored, partial=True, keep_options=True)["left_out"]:
            if entry["name"] in engine.core._params:
                raise ValueError(f'"{entry["name"]}" {entry["reason"]}')
        marks.update(renewed)
        return engine

    def saved(self) -> dict[str, Any]:
        """Straight into a tensor, which `torch.save` writes without another copy."""
        stored = torch.empty(
            self.core._call("checkpoint_bytes_with", b"{}"), dtype=torch.uint8, device="cpu"
        )
        self.core._call("save_memory_with", *raw(stored.numpy()), b"{}")
        return {"names": json.dumps(list(self.core._params)), "checkpoint": stored}

    def add(self, number: int, group: Group, name: str, param: torch.Tensor) -> int:
        while name in self.core._params:
            name += "'"
        self.core.declare(number, name, param, **_among(group, Axes))
        self.slots[id(param)] = slot = _Slot(param, name, self.core._id(name), number)
        return slot.number

    def follow(self, groups: list[Group]) -> None:
        """Passes on the options that have changed."""
        if not self.options.get("threads") and self._threads != torch.get_num_threads():
            self._threads = torch.get_num_threads()
            self.core.set_options(threads=self._threads)
        for number, group in enumerate(groups):
            self.follow_group(number, group)

    def follow_group(self, number: int, group: Group) -> None:
        known = self._sent[number] if number < len(self._sent) else None
        for key, beta in zip(_beta_keys(group), group["betas"], strict=False):
            if known is None and beta != group[key]:
                raise ValueError(f'group {number} has {key} {group[key]}, but "betas" says {beta}')
            if known is not None and beta != known[key]:  # It was changed under that spelling.
                group[key] = beta
        options = {key: _plain(group[key]) for key in _keys_of(group["rule"])}
        options |= _among(group, Precision)
        group["betas"] = _betas_of(options)
        if known is None:
            self.core.add_group(_rule_of(options), **_among(group, Precision))
            self._sent.append(options)
        elif options != known:
            self.core.set_rule(number, **options)
            self._sent[number] = options

    def step(self, groups: list[Group]) -> None:
        lent, moving = [], []
        for number, group in enumerate(groups):
            for param in group["params"]:
                if (gradient := param.grad) is None:
                    continue
                slot = self.slots[id(param)]
                if slot.group != number:
                    raise ValueError(f'"{slot.name}" has moved from group {slot.group} to {number}')
                rows = None
                if gradient.layout is not torch.strided:
                    gradient, rows = _sparse_parts(gradient)
                elif gradient.is_neg():
                    gradient = gradient.resolve_neg()
                if rows is None and param.dim() > 2 and gradient.stride() != param.stride():
                    gradient = torch.empty_like(param, dtype=gradient.dtype).copy_(gradient)
                lent.append((slot.number, to_dlpack(param), to_dlpack(gradient), None, rows))
                moving.append(param)
        # So that a backward pass through the old values raises PyTorch's own error.
        torch.autograd.graph.increment_version(moving)
        self.core._step(lent, None)


def _sparse_parts(gradient: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Values and rows, for the gradient of an embedding. Any other becomes dense."""
    if gradient.is_sparse and (gradient.sparse_dim(), gradient.dense_dim()) == (1, 1):
        return gradient._values(), to_dlpack(gradient._indices()[0].contiguous())
    return gradient.to_dense(), None


def _align(param: torch.Tensor, copies: dict[object, torch.Tensor]) -> None:
    """A tensor in a mapped file may start at any byte. Those that were one stay one."""
    if param.data_ptr() % param.element_size():
        place = param.data_ptr(), param.shape, param.stride()
        param.data = copies.setdefault(place, param.detach().clone())


def _plain(value: Any) -> Any:
    """A scheduler changes a rate that is a tensor in place."""
    return value.tolist() if hasattr(value, "tolist") else value


def _among(group: Group, keywords: type) -> Any:
    return {key: group[key] for key in keywords.__annotations__ if key in group}


def _keys_of(rule: str) -> list[str]:
    return ["rule", *vars(_RULES[rule])]


def _rule_of(group: Group) -> Rule:
    default = _RULES[group["rule"]]
    rule: Rule = type(default)(**{key: group[key] for key in vars(default)})
    return rule


def _beta_keys(group: Group) -> list[str]:
    own = vars(_RULES[group["rule"]])
    return [key for key in ("beta1", "beta2", "momentum") if key in own]


def _betas_of(group: Group) -> tuple[float, ...]:
    """PyTorch's users and its cyclic schedulers know the momenta by that name."""
    return tuple(group[key] for key in _beta_keys(group))
