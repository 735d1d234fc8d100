"""Options, and their JSON form."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from . import _core
from ._keywords import ScheduleOptions
from ._meanings import docstring

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Rule:
    """An update rule with its options."""

    name: ClassVar[str]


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
            namespace={"name": entry["name"]},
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
        return float(_core.schedule(self.settings, step)[0])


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
