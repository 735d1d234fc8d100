"""Options, and their JSON form."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from . import _core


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
        lines = "".join(f"\n    {name}: {kind} = {default!r}" for name, kind, default in fields)
        made.__doc__ = (
            f"The options of {entry['name']}; docs/optimizers.md has the formulas.\n{lines}"
        )
        made.__module__ = module
        classes[entry["class"]] = made
    return classes


def encoded(options: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"an option cannot be {value!r}")
        return value.tolist()

    return json.dumps(dict(options), default=plain).encode()


def schedule(kind: str, **options: Any) -> Callable[[int], float]:
    """From the number of steps taken to `lr_scale`. The kinds are cosine, linear, wsd and constant.

    The options are warmup_steps, total_steps, final_scale and decay_steps.
    """
    settings = encoded({"schedule": kind, **options})

    def scale(step: int) -> float:
        return float(_core.schedule(settings, step)[0])

    scale(0)
    return scale
