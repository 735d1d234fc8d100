"""Steps during the backward pass, so that no gradient is kept."""

import math
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._optimizer import StepReport
from ._evaluation import Hook

_REFUSAL = "step_in_backward has stepped already, so "


class BackwardSteps:
    """Code that clips or unscales gradients would find none, and do nothing in silence. So after
    the pass, the smallest parameter has a stand-in gradient with the norm of them all. That gives
    `clip_grad_norm_` the true norm to report, and `finish` refuses a stand-in that was changed.
    """

    def __init__(self, opt: Any) -> None:
        if opt._engine.options.get("max_grad_norm") not in (None, math.inf):
            raise ValueError(
                "step_in_backward cannot honor max_grad_norm, which needs every gradient"
            )
        self._opt = weakref.proxy(opt)
        self._hooks = WeakIdKeyDictionary()  # For each parameter, its place and its hook.
        self._reports: dict[int, StepReport] = {}  # Since the last `finish`, by the tensors' ids.
        self._smallest: Any = None
        self._stand_in: Any = None  # A copy.

    def watch(self) -> None:
        for number, group in enumerate(self._opt.param_groups):
            for place, param in enumerate(group["params"]):
                where, handle = self._hooks.get(param, (None, None))
                if where != (number, place) and param.requires_grad:
                    if handle is not None:
                        handle.remove()
                    handle = param.register_post_accumulate_grad_hook(
                        Hook(self._step, (number, place))
                    )
                    self._hooks[param] = (number, place), handle

    def _step(self, param: torch.Tensor, where: tuple[int, int]) -> None:
        opt, (number, place) = self._opt, where
        if not any(own is param for own in opt.param_groups[number]["params"][place : place + 1]):
            return  # It has moved, and `finish` will see to it.
        if (
            torch.distributed.is_available()
            and torch.distributed.is_initialized()
            and torch.distributed.get_world_size() > 1
        ):
            raise RuntimeError(
                "step_in_backward would step before the ranks' gradients are averaged"
            )
        if id(param) in self._reports:
            raise RuntimeError(
                _REFUSAL + "gradients cannot be accumulated: call step() after each backward pass"
            )
        opt._evaluation.before_step()
        report = opt._engine.step(opt, where)
        if report.grad_norm is None:
            report = report._replace(
                grad_norm=float(param.grad.to_dense().norm(dtype=torch.float64))
            )
        param.grad = None
        if not self._reports:
            torch.autograd.Variable._execution_engine.queue_callback(self._leave_stand_in)
        self._reports[id(param)] = report
        if self._stand_in is None and 0 < param.numel() < (
            math.inf if self._smallest is None else self._smallest.numel()
        ):
            self._smallest = param

    def _joined(self) -> StepReport:
        reports = self._reports.values()
        norm = math.sqrt(sum((report.grad_norm or 0) ** 2 for report in reports))
        culprit = next((report.bad_param for report in reports if report.bad_param), None)
        return StepReport(culprit is None, norm, culprit, sum(report.stepped for report in reports))

    def _leave_stand_in(self) -> None:
        norm = self._joined().grad_norm or 0
        if self._smallest is not None and norm <= torch.finfo(self._smallest.dtype).max:
            self._stand_in = torch.zeros_like(self._smallest, memory_format=torch.contiguous_format)
            self._stand_in.view(-1)[0] = norm
            self._smallest.grad = self._stand_in.clone()

    def finish(self) -> StepReport:
        """Steps what no hook has, such as a parameter that was thawed, and reports on all."""
        opt, smallest, stand_in = self._opt, self._smallest, self._stand_in
        try:
            if stand_in is not None:
                left, smallest.grad = smallest.grad, None
                if left is not None and not left.equal(stand_in):
                    raise RuntimeError(
                        _REFUSAL + "gradients cannot be clipped or scaled: "
                        "turn that off, as by Trainer's max_grad_norm=0"
                    )
            if opt._engine.follow(opt.param_groups, opt.state, to_step=True) and self._reports:
                raise RuntimeError(_REFUSAL + "set the groups' options before the backward pass")
            self._reports[0] = opt._engine.step(opt)
            self.watch()
            return self._joined()
        finally:
            self._reports, self._smallest, self._stand_in = {}, None, None
