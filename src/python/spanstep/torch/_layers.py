"""Which of a model's parameters are hidden matrices, and along which axes, by its own layers."""

import re
from typing import Any

from torch import nn

from .. import _core
from .._options import HEADS, Rule
from ._groups import Group

Axes = tuple[int, tuple[int, ...]]  # The fan-out, and the stack.

_OUTPUTS_FIRST = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_INPUTS_FIRST = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def groups_of(model: nn.Module, rule: Rule, partner: Rule | None) -> list[Group]:
    """Frozen parameters are among them, so that they move once they are thawed."""
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or hasattr(
        model, "_orig_mod"
    ):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    named = [(name.replace("_orig_mod.", ""), param) for name, param in model.named_parameters()]
    if partner is None and not rule.needs_matrices:
        return [{"params": named}]
    axes = _hidden_axes(model, partner is None)
    hidden = [(name, param) for name, param in named if axes[id(param)]]
    rest = [(name, param) for name, param in named if not axes[id(param)]]
    if rest and partner is None:
        raise ValueError(
            f'{rule.name} cannot take "{rest[0][0]}"; '
            "give partner=spanstep.AdamW() for such parameters"
        )
    groups = (
        {"params": hidden, "param_axes": [axes[id(param)] for _, param in hidden]},
        {"params": rest, "rule": partner},
    )
    return [group for group in groups if group["params"]]


def _hidden_axes(model: nn.Module, with_heads: bool) -> dict[int, Axes | None]:
    """By `id`. A tied parameter is hidden only if all its layers agree."""
    heads = (
        set() if with_heads else {id(each) for head in _heads_of(model) for each in head.modules()}
    )
    found: dict[int, Axes | None] = {}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            axes = None if id(module) in heads else _axes_in(module, name, param)
            if axes is not None:
                layout = _core.layout(
                    b'{"rule": "sgd"}', name, 0, list(param.shape), [], [axes[0]], list(axes[1])
                )
                axes = axes if layout["is_matrix"] else None
            found[id(param)] = axes if found.get(id(param), axes) == axes else None
    return found


def _axes_in(module: nn.Module, name: str, param: Any) -> Axes | None:
    if isinstance(module, nn.MultiheadAttention):
        return (0, ()) if name.endswith("proj_weight") else None
    # The experts of transformers say which way round they lie.
    if param.dim() == 3 and isinstance(getattr(module, "is_transposed", None), bool):
        return 2 if module.is_transposed else 1, (0,)
    if name != "weight":
        return None
    if isinstance(module, _OUTPUTS_FIRST):
        return 0, ()
    is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)  # GPT-2's Linear.
    return (
        (1, ()) if isinstance(module, _INPUTS_FIRST) or (is_conv1d and param.dim() == 2) else None
    )


def _heads_of(model: nn.Module) -> list[nn.Module]:
    """Those that the model or a name calls so. Else its last layer, unless that ends a block."""
    modules = dict(model.named_modules())
    heads = [module for path, module in modules.items() if path.rpartition(".")[2] in HEADS]
    if isinstance(own := getattr(model, "get_output_embeddings", lambda: None)(), nn.Module):
        heads.append(own)
    layers = [
        (path, module)
        for path, module in modules.items()
        if "weight" in module._parameters and _axes_in(module, "weight", module.weight)
    ]
    if heads or len(layers) < 2:
        return heads

    def kind_of(path: str, module: nn.Module) -> tuple[object, ...]:
        parent, _, name = path.rpartition(".")
        return re.sub(r"\d+", "", parent), name, module.weight.shape

    *others, last = (kind_of(*layer) for layer in layers)
    return [] if last in others else [layers[-1][1]]
