"""The optimizer behind PyTorch's: it steps the tensors of `state`, and is lent the rest."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import to_dlpack
from torch.utils.weak import WeakIdKeyDictionary

from .. import _core, _optimizer
from .._buffers import readable
from .._options import encoded
from .._parameters import Parameter
from . import _groups, _tensors
from ._groups import TORCH_DTYPES, Group

CHECKPOINT = "spanstep"  # Version 0.4 stored all state under this key, as one tensor of bytes.
_STARTED_LATER = "master_weights", "average_weights"  # The library starts these from the weights.
# Blocks of 8-bit state follow the weights' memory format. Beyond two axes, the state records it.
_STRIDES = "block_strides"

States = defaultdict[Any, dict[str, Any]]
Place = tuple[int, int]  # A group's number, and a place in its "params".


class Slot(NamedTuple):
    """A registered parameter. It holds while the parameter and its state give the same `key`."""

    param: Parameter
    labels: tuple[str, ...]  # Of its state, with "step" last.
    key: list[Any]


def _key_of(
    number: int, param: torch.Tensor, state: Mapping[str, Any], labels: Iterable[str]
) -> list[Any]:
    try:
        return [number, param.dtype, param.stride(), *[state[label].data_ptr() for label in labels]]
    except (KeyError, AttributeError):
        return []


def _loan_key(opt: Any, moving: list[Any]) -> list[Any] | None:
    """All that a loan depends on. It is flat, as lasting tuples would start garbage collection."""
    tensors = [*moving, *chain.from_iterable(map(dict.values, opt.state.values()))]
    try:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
    except (TypeError, RuntimeError):  # Someone has put into the state what is no dense tensor.
        return None
    lists = [group["params"] for group in opt.param_groups]
    return [
        *addresses,
        *map(len, lists),
        *map(id, chain(*lists, opt.state, moving)),
        *map(attrgetter("dtype"), moving),
        *map(torch.Tensor.numel, moving),
        *chain.from_iterable(map(torch.Tensor.stride, moving)),
    ]


class Engine:
    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.core = options, _optimizer.Optimizer(**options)
        self._slots: dict[int, Slot] = {}  # By the tensors' ids.
        self._sent: list[dict[str, Any]] = []  # The options that each group has in the library.
        self._retired = WeakIdKeyDictionary()  # The state of those that are in no group now.
        self._threads = 0
        # The ids that the last step left bound, and the addresses of their step counts.
        self._on_loan: tuple[list[int], list[int]] = [], []
        self._loan_key: list[Any] | None = None

    def follow(self, groups: list[Group], states: States, *, to_step: bool = False) -> bool:
        """Passes on the groups' options. Returns whether any had changed."""
        if not self.options.get("threads") and self._threads != torch.get_num_threads():
            self._threads = torch.get_num_threads()
            self.core.set_options(threads=self._threads)
        changed = False
        for number, group in enumerate(groups):
            is_new = number == len(self._sent)
            _groups.take_betas(group, group if is_new else self._sent[number])
            options = _groups.options_of(group) if to_step else _groups.at_rest(group)
            if is_new:
                self.core._core.add_groups(encoded(options), None)
                self._sent.append(options)
            elif options != self._sent[number]:
                self._change(number, options, group["params"], states)
                changed = True
        return changed

    def _change(
        self, number: int, options: dict[str, Any], params: list[Any], states: States
    ) -> None:
        def labels(own: dict[str, Any]) -> set[str]:
            layout = _core.layout(encoded(own), "", 0, [0, 2], [], [0], [])
            return {entry[0] for entry in layout["state"]}

        before: set[str] = set()
        after = before
        if options | {"lr": 0} != self._sent[number] | {"lr": 0}:
            before, after = labels(self._sent[number]), labels(options)
        if before != after:  # Or the library would add tensors of its own.
            self._release(map(id, params))
        self.core.set_rule(number, **options)
        self._sent[number] = options
        for param in params if before != after else ():
            for label in before - after:
                states.get(param, {}).pop(label, None)

    def prune(self, opt: Any) -> None:
        """Lets go of parameters that have left the groups. Their state lives while they do."""
        live = set(map(id, chain.from_iterable(group["params"] for group in opt.param_groups)))
        self._release(self._slots.keys() - live)
        if not live.issuperset(map(id, opt.state)):
            for param in [key for key in opt.state if id(key) not in live and torch.is_tensor(key)]:
                self._retired[param] = opt.state.pop(param)
        for param in [key for key in self._retired if id(key) in live]:
            opt.state.setdefault(param, self._retired.pop(param))

    def _release(self, keys: Iterable[int]) -> None:
        for key in list(keys):
            if (slot := self._slots.get(key)) is not None:
                self._end_loan()
                if self.core._params.get(slot.param.name) is slot.param:
                    self.core.remove(slot.param.name)
                del self._slots[key]

    def slots(self, groups: list[Group], states: States, places: list[Place]) -> list[Slot]:
        """Registers those whose state is new or has been replaced, or whose type has changed."""
        self._end_loan()
        params = [groups[number]["params"][place] for number, place in places]
        stale = {
            id(param): (number, place)
            for param, (number, place) in zip(params, places, strict=True)
            if (slot := self._slots.get(id(param))) is None
            or slot.key != _key_of(number, param, states[param], slot.labels)
        }
        self._release(stale)
        aligned: dict[object, torch.Tensor] = {}
        for number, place in stale.values():
            _tensors.align(groups[number]["params"][place], aligned)
            self._register(groups[number], number, place, states)
        return [self._slots[id(param)] for param in params]

    def _register(
        self, group: Group, number: int, place: int, states: States, name: str = ""
    ) -> None:
        param, name = group["params"][place], name or _groups.name_of(group, number, place)
        while name in self.core._params:
            name += "'"
        like, state = readable(param, f'weights of "{name}"'), states[param]
        layout, axes = _groups.layout_of(group, place, name, state)
        codes = [
            _tensors.strides_of(*form) for label, _, *form in layout["state"] if "_codes" in label
        ]
        if _has_other_form(state, codes[0] if codes else None):
            state = states[param] = _converted(group, place, state)
        tensors = {
            label: _tensors.conformed(
                state.get(label), f'{label} of "{name}"', TORCH_DTYPES[dtype], shape, strides
            )
            for label, dtype, shape, strides in layout["state"]
        }
        # PyTorch counts no steps for SGD and Muon, whose momentum shows that there has been one.
        count = state.get("step", float(any(state.get(label) is not None for label in tensors)))
        count = torch.as_tensor(count, device="cpu").reshape(())
        tensors["step"] = _tensors.conformed(count, f'step of "{name}"', torch.float32, [], [])
        own = Parameter(name, number, axes, like)
        own.kept = [tensor.detach() for tensor in tensors.values()]
        for label in "master_weights", _STRIDES:  # This group may keep neither.
            state.pop(label, None)
        state.update(tensors)
        if codes and param.dim() > 2:
            state[_STRIDES] = torch.tensor(codes[0], device="cpu")
        slot = self._slots[id(param)] = Slot(own, tuple(tensors), [])
        self.core._register(own, like, [tensor.data_ptr() for tensor in tensors.values()])
        slot.key.extend(_key_of(number, param, state, tensors))

    def _begin_loan(self, opt: Any, only: Place | None) -> None:
        if only is None:
            self.prune(opt)
        places = (
            (number, place)
            for number, group in enumerate(opt.param_groups)
            for place, param in enumerate(group["params"])
            if param.grad is not None
        )
        slots = self.slots(opt.param_groups, opt.state, [only] if only else list(places))
        self._on_loan = [own.param.id for own in slots], [own.key[-1] for own in slots]

    def _end_loan(self) -> None:
        self._loan_key = None
        self.core._core.unbind(self._on_loan[0])
        self._on_loan = [], []

    def step(self, opt: Any, only: Place | None = None) -> _optimizer.StepReport:
        """Of one parameter, or of all that have a gradient. Small ones step in a microsecond, so
        while the same ones lie in the same places, their weights stay bound."""
        self.core._last = [None]
        groups, key = opt.param_groups, None
        self.follow(groups, opt.state, to_step=True)
        if only is None:
            moving = [own for group in groups for own in group["params"] if own.grad is not None]
            key = _loan_key(opt, moving)
        else:
            moving = [groups[only[0]]["params"][only[1]]]
        weights: Iterable[Any] = repeat(None)
        if key is None or key != self._loan_key:
            self._begin_loan(opt, only)
            weights, key = map(to_dlpack, moving), None if only else _loan_key(opt, moving)
        lent = (
            (number, own, *_tensors.gradient_parts(param), count)
            for param, own, number, count in zip(moving, weights, *self._on_loan, strict=False)
        )
        # So that a backward pass through the old values raises PyTorch's own error.
        torch.autograd.graph.increment_version(moving)
        with self.core._lock:
            number = self._on_loan[0][0] if only else None
            report = self.core._step(lent, None, only=number, loan_lasts=True)
        self._loan_key = key
        return report

    def write_average(self, opt: Any, where: Place, out: torch.Tensor) -> None:
        self.follow(opt.param_groups, opt.state)
        (slot,) = self.slots(opt.param_groups, opt.state, [where])
        weights = to_dlpack(opt.param_groups[where[0]]["params"][where[1]])
        torch.autograd.graph.increment_version(out)
        with self.core._lock:
            lent = [(slot.param.id, weights, None, None, None, slot.key[-1])]
            self.core._core.average(lent, slot.param, readable(out, "out"))

    def restore(
        self, groups: list[Group], given: dict[Any, dict[str, Any]], checkpoint: Any
    ) -> States:
        """For a new engine. Raises unless each parameter's state is empty or whole."""
        states: States = defaultdict(dict, given)
        self.follow(groups, states)
        names = json.loads(checkpoint["names"]) if checkpoint else None
        aligned: dict[object, torch.Tensor] = {}
        for number, group in enumerate(groups):
            for place, param in enumerate(group["params"]):
                if not given.get(param) or id(param) in self._slots:
                    continue
                _tensors.align(param, aligned)
                if names is None:
                    self._take_state(group, number, place, states)
                    continue
                is_adafactor = group["rule"] == "adafactor" and param.dim() > 2
                if is_adafactor and not group.keys() & {"fan_out", "stack"}:
                    group["fan_out"] = 0  # As 0.4 factored it.
                self._register(group, number, place, states, names[states[param].pop("number")])
        if names is not None:
            self._load_checkpoint(checkpoint["checkpoint"].cpu().numpy())
        return states

    def _take_state(self, group: Group, number: int, place: int, states: States) -> None:
        param = group["params"][place]
        given = states[param]
        had = {label for label, tensor in given.items() if tensor is not None} - {"step"}
        self._register(group, number, place, states)
        if states[param] is not given:
            return  # It has been converted, and checked on the way.
        slot = self._slots[id(param)]
        for label in slot.labels[:-1]:
            subject, tensor = f'the state of "{slot.param.name}"', states[param][label]
            if had and label not in had and label not in _STARTED_LATER:
                raise ValueError(f"{subject} lacks {label}, which {group['rule']} needs")
            if label.endswith("_scales") and not (tensor.isfinite() & (tensor >= 0)).all():
                raise ValueError(f"{subject} has a value in {label} that is negative or not finite")

    def _load_checkpoint(self, stored: Any) -> None:
        report = self.core.load_bytes(stored, partial=True, keep_options=True)
        for entry in report["left_out"]:
            if entry["name"] in self.core._params:
                raise ValueError(f'"{entry["name"]}" {entry["reason"]}')
        for entry in self.core.describe()["params"]:
            self.core._params[entry["name"]].kept[-1].fill_(entry["steps"])


def _has_codes(state: Mapping[str, Any]) -> bool:
    return any("_codes" in label for label in state)


def _has_other_form(state: Mapping[str, Any], strides: list[int] | None) -> bool:
    """Whether it is not 8 bits with these strides or, if they are None, not floats."""
    if _has_codes(state):
        return strides is None or (_STRIDES in state and state[_STRIDES].tolist() != strides)
    return strides is not None and any(state[key] is not None for key in state.keys() - {"step"})


def _converted(group: Group, place: int, state: dict[str, Any]) -> dict[str, Any]:
    """The state in the group's `state_dtype`, by way of float32 and of checkpoints."""

    def convert(like: torch.Tensor, before: str, after: str) -> dict[str, Any]:
        params = [like] * (place + 1)
        source, target = Engine({}), Engine({})
        given: States = defaultdict(dict, {like: dict(state)})
        made: States = defaultdict(dict)
        old, new = (group | {"state_dtype": own, "params": params} for own in (before, after))
        source.follow([old], given)
        source._take_state(old, 0, place, given)
        target.follow([new], made)
        target._register(new, 0, place, made)
        target._load_checkpoint(source.core.save_bytes())
        others = given[like].keys() - source._slots[id(like)].labels[:-1]
        return made[like] | {label: given[like][label] for label in others}

    param, state = group["params"][place], dict(state)
    if _has_codes(state):
        strides = state.pop(_STRIDES).tolist() if _STRIDES in state else param.stride()
        state = convert(param.new_empty_strided(param.shape, strides), "i8", "f32")
    return convert(param, "f32", "i8") if group.get("state_dtype") == "i8" else state
