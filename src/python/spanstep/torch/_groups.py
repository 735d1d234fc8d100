"""A group's options, in our spelling and in that of torch.optim."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _core, rules
from .._buffers import DTYPES, STATE_DTYPES
from .._keywords import Axes, Precision
from .._options import axis_lists, encoded, group_options

Group = dict[str, Any]

RULES = {kind.name: kind() for kind in (getattr(rules, name) for name in rules.__all__)}
TORCH_DTYPES = [getattr(torch, name) for name in STATE_DTYPES]
_ALL_OPTIONS = {option for rule in RULES.values() for option in vars(rule)}
_JORDAN = 3.4445, -4.775, 2.0315
_SCALES = {None: "original", "original": "original", "match_rms_adamw": "match_rms"}
_ONLY_THEIRS = {"decoupled_weight_decay", "ns_coefficients", "adjust_lr_fn", "foreach"}


def _among(group: Mapping[str, Any], keywords: type) -> dict[str, Any]:
    return {key: group[key] for key in keywords.__annotations__ if key in group}


def _beta_keys(group: Group) -> list[str]:
    own = vars(RULES[group["rule"]])
    return [key for key in ("beta1", "beta2", "momentum") if key in own]


def betas_of(group: Group) -> tuple[float, ...]:
    """PyTorch's users, schedulers and monitors know the momenta by that name, and expect one."""
    return tuple(group[key] for key in _beta_keys(group)) or (0.0,)


def take_betas(group: Group, known: Mapping[str, Any]) -> None:
    """Takes those "betas" that differ from the `known` options, as they were set by that name."""
    for key, beta in zip(_beta_keys(group), group.get("betas", ()), strict=False):
        if beta != known.get(key):
            group[key] = beta
    group["betas"] = betas_of(group)


def options_of(group: Group) -> dict[str, Any]:
    """As the library takes them. A scheduler changes a rate that is a tensor in place."""
    own = {key: group[key] for key in ("rule", *vars(RULES[group["rule"]]))}
    own = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in own.items()}
    return own | _among(group, Precision)


def at_rest(group: Group) -> dict[str, Any]:
    """For all but a step. A scheduler that has run to its end may leave a rate below 0."""
    options = options_of(group)
    return options | {"lr": max(options["lr"], 0)}


def completed(given: Group, defaults: Group) -> Group:
    """With all the options of its rule. Raises for one that is wrong."""
    rule: Any = given.get("rule", defaults["rule"])
    if rule == defaults["rule"]:
        base = options_of(defaults)
    else:
        base = group_options(RULES.get(rule, rule) if isinstance(rule, str) else rule)
    if foreign := sorted(given.keys() & _ALL_OPTIONS - base.keys()):
        raise ValueError(f"{base['rule']} has no option {foreign[0]}")
    group = _among(defaults, Precision) | base | given | {"rule": base["rule"]}
    take_betas(group, {})
    _core.Optimizer().add_groups(encoded(options_of(group)), None)
    return group


def exported(group: Group) -> Group:
    """With the keys that torch.optim's optimizer for the same rule reads."""
    theirs: Group = {"foreach": None}
    if group["rule"] == "adamw":
        theirs["decoupled_weight_decay"] = group["decay_mode"] != "coupled"
    if group["rule"] == "adafactor":
        theirs["eps"] = group["eps1"], group["eps2"]
    if group["rule"] == "muon":
        steps = group["coefficients"]
        theirs["ns_coefficients"] = _JORDAN if isinstance(steps, str) else tuple(steps[0])
        theirs["adjust_lr_fn"] = "match_rms_adamw" if group["scale"] == "match_rms" else None
        theirs["eps"] = 1e-7
        if group["ns_steps"] is None:  # They need a number, which alone would choose the iteration.
            iterates = {steps if isinstance(steps, str) else "", group["normalization"]} != {"auto"}
            method = "newton_schulz" if iterates or group["arithmetic"] == "bf16" else "direct"
            theirs |= {"ns_steps": 5, "method": group["method"].replace("auto", method)}
    return group | theirs


def imported(saved: Group, own: Group) -> Group:
    """A saved group, ours or torch.optim's, in place of `own`."""
    rule, saved = str(saved.get("rule", own["rule"])), dict(saved)
    if "rule" not in saved:
        saved |= _translated(saved, rule)
    elif (
        "beta1" in saved
        and tuple(saved["betas"]) != betas_of(saved)
        and "differentiable" not in saved
    ):
        # With that key it has been through torch.optim, whose schedulers change "betas" alone.
        raise ValueError(f'a group has beta1 {saved["beta1"]}, but "betas" says {saved["betas"]}')
    if "beta1" not in vars(RULES[rule]):
        saved.pop("betas", None)
    if "eps" not in vars(RULES[rule]):
        saved.pop("eps", None)
    if foreign := sorted(saved.keys() & _ALL_OPTIONS - vars(RULES[rule]).keys()):
        raise ValueError(f"the state_dict has the option {foreign[0]}, which {rule} has not")
    base = group_options(RULES[rule]) | (options_of(own) if rule == own["rule"] else {})
    kept = {key: own[key] for key in ("param_axes", *Precision.__annotations__) if key in own}
    group = base | _among(own, Axes) | saved | kept
    take_betas(group, {})
    return {key: value for key, value in group.items() if key not in _ONLY_THEIRS}


def _translated(theirs: Group, rule: str) -> Group:
    if rule == "adamw" and "decoupled_weight_decay" in theirs:
        return {"decay_mode": "lr" if theirs["decoupled_weight_decay"] else "coupled"}
    if rule == "adafactor" and isinstance(theirs.get("eps"), tuple | list):
        return dict(zip(("eps1", "eps2"), theirs["eps"], strict=True))
    if rule == "muon" and "ns_coefficients" in theirs:
        steps, scale = [list(theirs["ns_coefficients"])], _SCALES[theirs["adjust_lr_fn"]]
        return {"method": "newton_schulz", "coefficients": steps, "scale": scale, "poles": 2}
    return {}


def name_of(group: Group, number: int, place: int) -> str:
    names = group.get("param_names", ())
    return str(names[place]) if place < len(names) else f"group {number}, parameter {place}"


def layout_of(
    group: Group, place: int, name: str, state: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `_core.layout` says of a parameter that has this state, and its axes."""
    param, axes = group["params"][place], _among(group, Axes)
    known = group.get("param_axes", ())
    if not axes and RULES[group["rule"]].needs_matrices and place < len(known):
        axes = dict(zip(("fan_out", "stack"), known[place], strict=True))
    if not axes and group["rule"] == "adafactor" and param.dim() > 2:
        # PyTorch factors the last two axes. State that spans the first was made as one matrix.
        theirs = *param.shape[:-2], 1, param.shape[-1]
        if "col_var" not in state or state["col_var"].shape == theirs:
            axes = {"fan_out": -2, "stack": list(range(param.dim() - 2))}
    if param.dtype not in TORCH_DTYPES[: len(DTYPES)]:
        raise TypeError(f'"{name}" is {param.dtype}, but must be one of {", ".join(DTYPES)}')
    like = TORCH_DTYPES.index(param.dtype), list(param.shape), list(param.stride())
    return _core.layout(encoded(at_rest(group)), name, *like, *axis_lists(axes)), axes
