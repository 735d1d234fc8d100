"""Options, and their JSON form."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from . import _core
from ._keywords import ScheduleOptions
from ._meanings import docstring

if TYPE_CHECKING:
    from typing_extensions import Unpack


# What models call their output layer, which takes the partner.
HEADS = {
    "head",
    "lm_head",
    "logits",
    "logits_dense",
    "classifier",
    "unembed",
    "score",
    "qa_outputs",
}


class Rule:
    """An update rule with its options."""

    name: ClassVar[str]
    needs_matrices: ClassVar[bool]


class Recipe:
    """A rule for hidden matrices, and a partner for all else."""

    name: ClassVar[str]


def classes_of(base: type, module: str) -> dict[str, type]:
    """Frozen dataclasses, from the library's own tables."""
    classes = {}
    for entry in json.loads(_core.option_tables())[base.__name__.lower()]:
        fields = [
            (name, kind, tuple(default) if isinstance(default, list) else default)
            for name, kind, default in entry["options"]
        ]
        made = dataclasses.make_dataclass(
            entry["class"],
            fields,
            bases=(base,),
            namespace={key: entry[key] for key in ("name", "needs_matrices")},
            frozen=True,
            kw_only=True,
        )
        made.__doc__ = docstring(entry)
        made.__module__ = module
        classes[entry["class"]] = made
    return classes


def group_options(rule: Rule) -> dict[str, Any]:
    if not isinstance(rule, Rule):
        raise TypeError(f"a group needs a rule such as spanstep.AdamW(), not {rule!r}")
    return {"rule": rule.name, **vars(rule)}


def has_average(group: Mapping[str, Any]) -> bool:
    return group["average_decay"] is not None or "schedule_free" in group["rule"]


def axis_lists(axes: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The fan-out axes and the stack's, from `Axes`."""
    if unknown := axes.keys() - {"fan_out", "stack"}:
        raise ValueError(f"axes: unknown option {min(unknown)}; the options are: fan_out, stack")
    lists = [
        np.ravel(axes.get(key, usual)).tolist() for key, usual in (("fan_out", 0), ("stack", []))
    ]
    if not all(type(axis) is int and abs(axis) < 1 << 31 for axis in lists[0] + lists[1]):
        raise ValueError(f"axes: {dict(axes)} must list whole numbers")
    return lists[0], lists[1]


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def encoded(options: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"an option cannot be {value!r}")
        return value.tolist()

    members = []
    for name, value in options.items():
        if name == "max_grad_norm" and value == math.inf:
            value = None
        try:
            members.append(json.dumps({name: value}, default=plain, allow_nan=False)[1:-1])
        except ValueError:
            raise ValueError(f"{name} is {value}, but must be finite") from None
    return f"{{{', '.join(members)}}}".encode()


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What `schedule` returns. `settings` is its JSON."""

    settings: bytes

    def __call__(self, step: int) -> float:
        return _core.schedule(self.settings, step)


def schedule(
    kind: Literal["cosine", "linear", "wsd", "constant"], **options: Unpack[ScheduleOptions]
) -> Schedule:
    """A function from the number of steps taken to `lr_scale`.

    warmup_steps: The scale rises to 1 over so many steps.
    total_steps: It reaches `final_scale` here. A constant schedule has neither.
    final_scale: By default 0.
    decay_steps: For wsd, which stays at 1 until so many steps before the end.
    """
    scale = Schedule(encoded({"schedule": kind, **options}))
    scale(0)
    return scale
