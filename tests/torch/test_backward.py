"""step_in_backward in plain loops, and in those that go wrong."""

import copy

import pytest
import spanstep
import torch
from test_models import backward, gpt2, with_partner
from test_torch_optimizer import Optimizer, distance
from torch.profiler import profile


def run(model, opt, steps=2):
    for _ in range(steps):
        backward(model)
        opt.step()
        opt.zero_grad()


def plain(steps=2):
    model = gpt2()
    run(model, with_partner(model), steps)
    return model


def test_it_frees_the_gradients_and_takes_thawed_parameters():
    model = gpt2()
    model.transformer.wpe.requires_grad_(False)
    opt = with_partner(model, step_in_backward=True)
    model.requires_grad_(True)
    for largest in 32 * 16, 1:  # At first the table that had no hook, and then the stand-ins.
        backward(model)
        assert max(param.grad.numel() for param in model.parameters()) == largest
        opt.step()
        opt.zero_grad()
    assert distance(model, plain()) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing_every_part_has_its_true_norm(reentrant):
    norms, models = [], (gpt2(), gpt2())
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        opt = with_partner(model, step_in_backward=model is models[1])
        backward(model)
        parts = model, *model.transformer.h
        norms.append([torch.nn.utils.clip_grad_norm_(m.parameters(), 1e9).item() for m in parts])
        opt.step()
    assert norms[0] == pytest.approx(norms[1], rel=1e-5) and distance(*models) == 0


def test_clipping_one_layer_and_loss_scaling_are_refused():
    model = gpt2()
    opt = with_partner(model, step_in_backward=True)
    backward(model)
    torch.nn.utils.clip_grad_norm_(model.lm_head.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="cannot be clipped or scaled"):
        opt.step()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.arange(8)[None]).logits.mean()).backward()
    with pytest.raises(RuntimeError, match="cannot be clipped or scaled"):
        scaler.step(opt)


def test_several_ranks_are_refused_before_anything_moves(monkeypatch):
    model = gpt2()
    opt = with_partner(model, step_in_backward=True)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(RuntimeError, match="before the ranks' gradients are averaged"):
        backward(model)
    assert distance(model, gpt2()) == 0 == opt.last_report.stepped


def test_a_bad_gradient_stays_out_of_its_own_parameter():
    good, bad = (torch.zeros(3, requires_grad=True) for _ in range(2))
    opt = Optimizer([good, bad], spanstep.Sgd(lr=1), step_in_backward=True)
    (good.sum() + bad.sum() * torch.nan).backward()
    torch.nn.utils.clip_grad_norm_([good, bad], torch.inf)  # As Trainer does, for its log.
    with pytest.warns(RuntimeWarning, match="parameter 1"):
        opt.step()
    assert good.tolist() == [-1] * 3 and bad.tolist() == [0] * 3


def test_a_pass_without_a_step_is_refused_once_and_the_run_goes_on():
    model = gpt2()
    opt = with_partner(model, step_in_backward=True)
    backward(model)
    opt.zero_grad()
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        backward(model)
    run(model, opt, 1)
    assert distance(model, plain()) == 0


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_later_optimizer_takes_the_parameters_over(in_backward):
    model = gpt2()
    first = Optimizer(model, spanstep.Sgd(lr=1), step_in_backward=True)
    run(model, with_partner(model, step_in_backward=in_backward))
    assert distance(model, plain()) == 0
    assert not any(state["step"] for state in first.state.values())


def test_a_group_may_leave():
    model = gpt2()
    opt = with_partner(model, step_in_backward=True)
    left = opt.param_groups.pop()["params"]
    run(model, opt)
    assert opt.state and not any(param in opt.state for param in left)


def test_tied_gradients_are_summed_in_place_and_the_model_can_still_be_copied():
    def sums_into_new_tensors(model):
        with profile(record_shapes=True) as record:
            backward(model)
        events = record.events()
        return sum(e.name == "aten::add" and e.input_shapes[0] == [50, 16] for e in events)

    model = gpt2()
    opt = with_partner(model, step_in_backward=True)
    assert sums_into_new_tensors(copy.deepcopy(model)) == 1
    assert sums_into_new_tensors(model) == 0
    opt.step()
    assert distance(model, plain(1)) == 0


def test_a_compiled_model_has_the_bits_of_plain_steps():
    model = gpt2()
    run(torch.compile(model, backend="eager"), with_partner(model, step_in_backward=True))
    assert distance(model, plain()) == 0
