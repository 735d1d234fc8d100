"""Steps during the backward pass, so that no gradient is kept."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._optimizer import StepReport
from ._engine import Place
from ._evaluation import Hook

_REFUSAL = "step_in_backward has stepped already, so "
_HANDLES = WeakIdKeyDictionary()  # Of each parameter's hooks, whichever optimizer set them.


def unhook(params: Iterable[torch.Tensor]) -> None:
    """So that an earlier optimizer, which may still be alive, leaves their gradients alone."""
    for param in params:
        for handle in _HANDLES.pop(param, ()):
            handle.remove()


class _SumInPlace:
    """A tied output layer's gradient is a view, to which autograd would add the embedding's in a
    third tensor of that size. This forward hook lets it add in place.
    """

    def __call__(self, _: Any, __: Any, output: torch.Tensor) -> None:
        node = None if torch.compiler.is_compiling() else output.grad_fn
        for _ in range(3):  # Through the reshaping and the product, to the weights' transpose.
            if node is not None and node.name() == "TBackward0":
                node.register_hook(_no_longer_a_view)
            node = node.next_functions[-1][0] if node and node.next_functions else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


def _no_longer_a_view(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    return None if torch.is_grad_enabled() or gradients[0] is None else (gradients[0].data,)


class BackwardSteps:
    """Code that clips or unscales gradients would find none, and do nothing in silence. So until
    `finish`, each gradient has a stand-in: one number, its norm. That gives `clip_grad_norm_` the
    true norm to report, and `finish` refuses a stand-in that was changed.
    """

    def __init__(self, opt: Any, model: torch.nn.Module | None) -> None:
        if opt._engine.options.get("max_grad_norm") not in (None, math.inf):
            raise ValueError(
                "step_in_backward cannot honor max_grad_norm, which needs every gradient"
            )
        self._opt = weakref.proxy(opt)
        self._places = WeakIdKeyDictionary()  # Where each parameter was when it got its hooks.
        # Since the last `finish`, by the tensors' ids: each one, its stand-in's value, its report.
        self._stepped: dict[int, tuple[torch.Tensor, float, StepReport]] = {}
        layers = [] if model is None else list(model.modules())
        tables = {id(layer.weight) for layer in layers if isinstance(layer, torch.nn.Embedding)}
        for layer in layers:
            if type(layer) is torch.nn.Linear and id(layer.weight) in tables:
                weakref.finalize(self, layer.register_forward_hook(_SumInPlace()).remove)

    def watch(self) -> None:
        opt = self._opt
        fresh = {
            (number, place): param
            for number, group in enumerate(opt.param_groups)
            for place, param in enumerate(group["params"])
            if param.requires_grad and self._places.get(param) != (number, place)
        }
        if not fresh:
            return
        # Within a pass, their records would lie among the activations, and split the heap for good.
        opt._engine.follow(opt.param_groups, opt.state)
        opt._engine.slots(opt.param_groups, opt.state, [at for at in fresh if fresh[at].is_cpu])
        for where, param in fresh.items():
            unhook([param])
            self._places[param] = where
            _HANDLES[param] = (
                param.register_hook(Hook(self._refuse_second, id(param))),
                param.register_post_accumulate_grad_hook(Hook(self._step, where)),
            )

    def _refuse_second(self, _: Any, key: int) -> None:
        if key in self._stepped:
            self.forget()
            raise RuntimeError(
                _REFUSAL + "gradients cannot be accumulated: call step() after each backward pass"
            )

    def _step(self, param: torch.Tensor, where: Place) -> None:
        opt, (number, place) = self._opt, where
        params = opt.param_groups[number]["params"] if number < len(opt.param_groups) else []
        if param.grad is None or place >= len(params) or params[place] is not param:
            return  # If it has moved, `finish` will see to it.
        ranks = torch.distributed
        if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
            raise RuntimeError(
                "step_in_backward would step before the ranks' gradients are averaged"
            )
        opt._evaluation.before_step()
        report = opt._engine.step(opt, where)
        if (norm := report.grad_norm) is None:
            norm = float(param.grad.to_dense().norm(dtype=torch.float64))
        stand_in = torch.tensor(norm, dtype=torch.float64, device="cpu").to(param.dtype)
        self._stepped[id(param)] = param, stand_in.item(), report._replace(grad_norm=norm)
        param.grad = stand_in.expand(param.shape).data  # PyTorch checks the shape only here.
        param.grad.data = stand_in.view(1)

    def forget(self) -> list[StepReport]:
        """Takes the stand-ins away, and gives the reports since it last did."""
        stepped, self._stepped = self._stepped.values(), {}
        for param, _, _ in stepped:
            param.grad = None
        return [report for _, _, report in stepped]

    def finish(self) -> StepReport:
        """Steps what no hook has, such as a parameter that was thawed, and reports on all."""
        opt = self._opt
        # One bad gradient turns all into NaN, even where the norm is only asked for.
        is_changed = any(
            param.grad is not None and abs(param.grad.item() - value) > 0
            for param, value, _ in self._stepped.values()
        )
        reports = self.forget()
        if is_changed:
            raise RuntimeError(
                _REFUSAL + "gradients cannot be clipped or scaled: "
                "turn that off, as by Trainer's max_grad_norm=0"
            )
        if opt._engine.follow(opt.param_groups, opt.state, to_step=True) and reports:
            raise RuntimeError(_REFUSAL + "set the groups' options before the backward pass")
        reports.append(opt._engine.step(opt))
        self.watch()
        norm = math.hypot(*(report.grad_norm or 0 for report in reports))
        culprit = next((report.bad_param for report in reports if report.bad_param), None)
        return StepReport(culprit is None, norm, culprit, sum(report.stepped for report in reports))
