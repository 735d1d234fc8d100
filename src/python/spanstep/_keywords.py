"""The keyword arguments that type checkers see. The functions that take them say what they mean."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class Runtime(TypedDict, total=False):
    threads: int
    isa: Literal["auto", "baseline", "avx2", "avx512", "neon"]


class OptimizerOptions(Runtime, total=False):
    check_finite: bool
    max_grad_norm: float | None
    seed: int


class Precision(TypedDict, total=False):
    state_dtype: Literal["f32", "bf16", "i8"]
    half_weights: Literal["master_copy", "stochastic"]


class HostOptions(OptimizerOptions, Precision, total=False):
    """Of spanstep.jax and spanstep.torch."""


class Axes(TypedDict, total=False):
    fan_out: int | Sequence[int]
    stack: int | Sequence[int]


class StepOptions(TypedDict, total=False):
    lr_scale: float
    grad_scale: float
    collect_stats: bool


class LoadOptions(TypedDict, total=False):
    weights: bool | Mapping[str, Any] | None
    partial: bool
    keep_options: bool


class ScheduleOptions(TypedDict, total=False):
    warmup_steps: int
    total_steps: int
    final_scale: float
    decay_steps: int


class LutOptions(Runtime, total=False):
    bits: int
    group_size: int
    segment_count: int
    refine_steps: int
    preconditioner: Literal["none", "tanh"]
    precondition_strength: float
    fit: Literal["quantile", "density", "optimal"]
    codebook_dtype: Literal["f16", "f32"]


class KvOptions(TypedDict, total=False):
    """Its two strings are untyped, so that a `dict[str, int]` of widths can be passed by `**`."""

    threads: int
    isa: Any
    key_bits: int
    value_bits: int
    page_tokens: int
    sink_tokens: int
    value_dim: int
    open_dtype: Any
    draft_tokens: int
    window_tokens: int
    soft_cap: float
    faint_share: float | None


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`HostOptions`, as the optimizer's and its groups'."""
    precision = {key: value for key, value in options.items() if key in Precision.__annotations__}
    return {key: value for key, value in options.items() if key not in precision}, precision
