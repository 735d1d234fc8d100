"""Swaps averages into a model's weights, and out again."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from .._options import has_average

_KEPT = "training_weights"  # In a parameter's state, while the parameter holds its average.


class Hook:
    """Calls a method while its object lives. A copy, as in a copied model, does nothing."""

    def __init__(self, method: Callable[..., None] | None = None, *arguments: Any) -> None:
        self._method, self._arguments = method and weakref.WeakMethod(method), arguments

    def __call__(self, source: Any, *_: Any) -> None:
        if self._method is not None and (method := self._method()) is not None:
            method(source, *self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Evaluation:
    """Trainer saves a model without a call of `eval`. So where there is a model, a `state_dict` of
    either puts the averages in, in the mode "saved", which ends by itself when training goes on.
    """

    def __init__(self, opt: Any, model: Any) -> None:
        self._opt = weakref.proxy(opt)
        self._model: Callable[[], Any] = (lambda: None) if model is None else weakref.ref(model)
        self._mode: Literal["train", "eval", "saved"] = "train"
        self._on_save: Any = None
        self._on_forward: Any = None

    def _averaged(self) -> Iterator[tuple[tuple[int, int], torch.Tensor, dict[str, Any]]]:
        for number, group in enumerate(self._opt.param_groups):
            for place, param in enumerate(group["params"] if has_average(group) else ()):
                if state := self._opt.state.get(param):
                    yield (number, place), param, state

    def watch(self) -> None:
        model = self._model()
        if (
            model is not None
            and self._on_save is None
            and any(map(has_average, self._opt.param_groups))
        ):
            self._on_save = model.register_state_dict_pre_hook(Hook(self.before_save))

    def enter(self, mode: Literal["eval", "saved"]) -> None:
        self._set_mode(mode)
        for where, param, state in self._averaged():
            if _KEPT not in state:
                state[_KEPT] = param.detach().clone()
                self._opt._engine.write_average(self._opt, where, param)

    def leave(self) -> None:
        if self._mode == "train":
            return
        for param, state in self._opt.state.items():
            if _KEPT in state:
                with torch.no_grad():
                    param.copy_(state[_KEPT])
                del state[_KEPT]
        self._set_mode("train")

    def _set_mode(self, mode: Literal["train", "eval", "saved"]) -> None:
        self._mode = mode
        if self._on_forward is not None:
            self._on_forward = self._on_forward.remove()
        if mode == "saved" and (model := self._model()) is not None:
            self._on_forward = model.register_forward_pre_hook(Hook(self._before_forward))

    def _before_forward(self, model: Any) -> None:
        if torch.is_grad_enabled() and model.training:
            self.leave()

    def before_save(self, _: Any = None) -> None:
        if self._mode == "train" and self._on_save is not None:
            self.enter("saved")

    def before_step(self) -> None:
        if self._mode == "eval":
            raise RuntimeError("the optimizer is in evaluation mode; call its train() first")
        self.leave()

    def after_load(self) -> None:
        holds_averages = any(_KEPT in state for state in self._opt.state.values())
        self._set_mode(
            "train" if not holds_averages else "saved" if self._model() is not None else "eval"
        )
        self.watch()

    def average(self, param: torch.Tensor) -> torch.Tensor:
        for number, group in enumerate(self._opt.param_groups):
            for place in (place for place, own in enumerate(group["params"]) if own is param):
                out, state = param.detach().clone(), self._opt.state.get(param)
                if state and _KEPT not in state:
                    self._opt._engine.write_average(self._opt, (number, place), out)
                return out
        raise ValueError("the tensor is not one of this optimizer's parameters")
