"""What Flax's names and shapes tell of a leaf. A name is its path, joined by dots."""

import re
from collections.abc import Mapping

from ._keywords import Axes

HEADS = {"head", "lm_head", "logits", "logits_dense", "classifier", "unembed"}
Shapes = Mapping[str, tuple[int, ...]]


def is_hidden_kernel(name: str) -> bool:
    *modules, own = re.split(r"[./]", name)
    return own == "kernel" and HEADS.isdisjoint(modules)


def axes_of(name: str, shapes: Shapes) -> Axes:
    """A kernel is [*stack, *inputs, *outputs], where the stack comes from nn.scan or nn.vmap."""
    shape = shapes[name]
    found = re.fullmatch(r"(.*[./])?([^./]+)([./])kernel", name)
    if found is None or len(shape) < 3:
        return {"fan_out": -1}
    parent, module, dot = found[1] or "", found[2], found[3]
    stacked, outputs = 0, 1
    bias = shapes.get(f"{parent}{module}{dot}bias", ())
    # A bias is [*stack, *outputs], which settles it.
    splits = [
        count
        for count in range(len(bias) if len(bias) < len(shape) else 0)
        if bias == shape[:count] + shape[count - len(bias) :]
    ]
    if splits:
        stacked, outputs = splits[0], len(bias) - splits[0]
    elif module in ("query", "key", "value"):
        stacked, outputs = len(shape) - 3, 2
    elif module == "out" and f"{parent}query{dot}kernel" in shapes:
        stacked = len(shape) - 3
    elif re.fullmatch(r"Dense_\d+", module):
        stacked = len(shape) - 2
    return {"fan_out": list(range(-outputs, 0)), "stack": list(range(stacked))}
