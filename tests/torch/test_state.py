"""The state as PyTorch's own: its names, its tools, and what the last release stored."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import spanstep
import torch
import torch.distributed.checkpoint as dcp
from test_torch_optimizer import Optimizer, distance, network, train, with_muon
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state

DATA = Path(__file__).parents[1] / "data"
PAIRS = {
    "AdamW": ({"amsgrad": True, "betas": (0.8, 0.9)}, spanstep.AdamW()),
    "Adam": ({"weight_decay": 0.1, "lr": 0.01}, spanstep.AdamW()),
    "SGD": ({"momentum": 0.9, "dampening": 0.2, "lr": 0.05}, spanstep.Sgd()),
    "RMSprop": ({"momentum": 0.5, "centered": True, "lr": 1e-3}, spanstep.RmsProp()),
    "Adagrad": ({"lr_decay": 0.1, "initial_accumulator_value": 0.1}, spanstep.Adagrad()),
    "Adafactor": ({"eps": (1e-6, 1e-2)}, spanstep.Adafactor()),
    "Muon": ({"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}, spanstep.Muon()),
}


def through_a_file(stored):
    file = io.BytesIO()
    torch.save(stored, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def params_for(name, model):
    return [model[3].weight] if name == "Muon" else list(model.parameters())


def narrow_run(state_dtype, stored=None):
    model = network()
    opt = Optimizer(model, spanstep.Muon(), partner=spanstep.AdamW(), state_dtype=state_dtype)
    if stored is not None:
        model.load_state_dict(stored[0])
        opt.load_state_dict(stored[1])
    return model, opt


def test_8_bit_state_resumes_with_the_same_bits_and_converts_by_a_load():
    alone, opt = narrow_run("i8")
    train(alone, opt, range(4))
    stored = through_a_file([alone.state_dict(), opt.state_dict()])
    train(alone, opt, range(4, 8))
    for turn, state_dtype in enumerate(["i8", "f32", "i8", "bf16"]):
        model, opt = narrow_run(state_dtype, stored)
        stored = through_a_file([model.state_dict(), opt.state_dict()])
        kinds = {t.dtype for own in opt.state.values() for t in own.values() if t.dim()}
        assert (torch.int8 in kinds) == (state_dtype == "i8")
        assert {float(own["step"]) for own in opt.state.values()} == {4}
        train(model, opt, range(4, 8))
        assert distance(alone, model) <= (0.05 * distance(alone, network()) if turn else 0)


@pytest.mark.parametrize("way", ["in the run", "by a load", "by a load as f32", "made contiguous"])
def test_8_bit_state_follows_its_weights_to_another_memory_format(way):
    def step(weights, opt):
        weights.grad = gradient
        before = weights.detach().clone()
        opt.step()
        return weights.detach() - before

    gradient = torch.randn(8, 32, 3, 3) * torch.logspace(-1, 1, 9).view(3, 3)
    weights = torch.zeros(8, 32, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    opt = Optimizer([weights], spanstep.AdamW(), state_dtype="i8")
    want = step(weights, opt)
    stored = through_a_file(opt.state_dict())
    if way == "made contiguous":  # As safetensors needs it; the weights keep their format.
        stored["state"][0] = {key: own.contiguous() for key, own in stored["state"][0].items()}
    else:
        weights.data = weights.data.contiguous()
    if way != "in the run":
        opt = Optimizer([weights], spanstep.AdamW(), state_dtype="f32" if "f32" in way else "i8")
        opt.load_state_dict(stored)
    assert (step(weights, opt) - want).norm() < 0.1 * want.norm()


def test_a_load_into_less_precision_keeps_the_training_weights_and_drops_the_master_copy():
    rule, models = spanstep.AdamW(lr=0.01, average_decay=0.9), (network(), network())
    first = Optimizer(models[0].bfloat16(), rule)
    train(models[0], first, range(4))
    stored = through_a_file([models[0].state_dict(), first.state_dict()])
    for state_dtype in "i8", "f32":
        options = {"state_dtype": state_dtype, "half_weights": "stochastic"}
        second = Optimizer(models[1].bfloat16(), rule, **options)
        models[1].load_state_dict(stored[0])
        second.load_state_dict(copy.deepcopy(stored[1]))
        for opt in first, second:
            opt.train()
        assert distance(*models) == 0
        assert not any("master_weights" in own for own in second.state.values())


@pytest.mark.parametrize("state_dtype", ["i8", "f32"])
@pytest.mark.parametrize("damage", [float("nan"), float("inf"), -1.0, "codes"])
def test_damaged_8_bit_state_is_refused_and_nothing_changes(state_dtype, damage):
    model, opt = narrow_run("i8")
    train(model, opt, range(2))
    stored = through_a_file(opt.state_dict())
    own = next(own for own in stored["state"].values() if "exp_avg_codes" in own)
    if damage == "codes":
        own["exp_avg_codes"] = own["exp_avg_codes"].float()
    else:
        own["exp_avg_scales"][0] = damage
    runs = narrow_run(state_dtype), narrow_run(state_dtype)
    for run in runs:
        train(*run, range(2))
    with pytest.raises(ValueError, match="exp_avg_"):
        runs[0][1].load_state_dict(stored)
    for run in runs:
        train(*run, range(2, 4))
    assert distance(runs[0][0], runs[1][0]) == 0


@pytest.mark.parametrize("name", PAIRS)
def test_a_run_moves_to_torch_optim_and_back(name):
    (options, rule), kind = PAIRS[name], getattr(torch.optim, name)
    alone, moved = network(), network()
    train(alone, kind(params_for(name, alone), **options), range(12))
    opt = kind(params_for(name, moved), **options)
    for turn in range(4):
        train(moved, opt, range(3 * turn, 3 * turn + 3))
        stored = through_a_file(opt.state_dict())
        opt = (
            kind(params_for(name, moved)) if turn % 2 else Optimizer(params_for(name, moved), rule)
        )
        opt.load_state_dict(stored)
    # PyTorch's Muon computes in bf16.
    assert distance(alone, moved) < (0.1 if name == "Muon" else 1e-4) * distance(alone, network())


@pytest.mark.parametrize("name", PAIRS)
def test_a_run_that_began_here_goes_on_in_torch_optim(name):
    models = network(), network()
    for model in models:
        opt = Optimizer(params_for(name, model), PAIRS[name][1])
        train(model, opt, range(3))
        if model is models[1]:
            stored, opt = (
                through_a_file(opt.state_dict()),
                getattr(torch.optim, name)(params_for(name, model)),
            )
            opt.load_state_dict(stored)
        train(model, opt, range(3, 6))
    assert distance(*models) < (0.3 if name == "Muon" else 1e-3) * distance(models[0], network())


def test_the_state_is_stepped_in_place_and_saved_without_a_copy():
    model = network().to(torch.bfloat16, memory_format=torch.channels_last)
    opt = Optimizer(model, spanstep.AdamW())
    train(model, opt, range(2))
    state, stored = opt.state[model[0].weight], opt.state_dict()["state"][0]
    assert list(state) == ["exp_avg", "exp_avg_sq", "master_weights", "step"]
    assert all(stored[key] is state[key] for key in state)
    before = copy.deepcopy(state)
    opt.load_state_dict(opt.state_dict())
    torch.testing.assert_close(opt.state[model[0].weight], before, rtol=0, atol=0)
    train(model, opt, range(1))
    assert state["step"] == 3 and state["master_weights"].bfloat16().equal(model[0].weight)
    assert state["exp_avg"].dtype == torch.float32 and not state["exp_avg"].equal(before["exp_avg"])


def test_state_that_the_caller_changes_counts():
    params = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    opts = Optimizer(params[:1], spanstep.AdamW()), torch.optim.AdamW(params[1:], weight_decay=0)
    for param, opt in zip(params, opts, strict=True):
        param.grad = torch.ones(2)
        opt.step()
        opt.state[param]["exp_avg"] = torch.tensor([5.0, -5.0])
        opt.state[param]["exp_avg_sq"].data = torch.full((2,), 4.0)
        opt.step()
        opt.state[param]["step"].fill_(100)
        opt.step()
    torch.testing.assert_close(*params)


def test_options_add_and_drop_tensors():
    param = nn.Parameter(torch.zeros(2))
    param.grad, opt = torch.ones(2), Optimizer([param], spanstep.Sgd(lr=1))
    for momentum, labels in (0, {"step"}), (0.5, {"step", "momentum_buffer"}), (0, {"step"}):
        opt.param_groups[0]["momentum"] = momentum
        opt.step()
        assert opt.state[param].keys() == labels
    assert (param == -3).all()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flat", [False, True])
def test_a_distributed_checkpoint_resumes_with_the_same_bits(tmp_path, flat):
    def start():
        model = network().bfloat16()
        return model, Optimizer(model, spanstep.Muon(), partner=spanstep.AdamW())

    options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flat)

    def stored(model, opt):
        return dict(
            zip(
                ("model", "opt"), dcp_state.get_state_dict(model, opt, options=options), strict=True
            )
        )

    first, second = start(), start()
    train(*first, range(3))
    dcp.save(stored(*first), checkpoint_id=tmp_path)
    dcp.load(loaded := stored(*second), checkpoint_id=tmp_path)
    dcp_state.set_state_dict(
        *second, model_state_dict=loaded["model"], optim_state_dict=loaded["opt"], options=options
    )
    for run in first, second:
        train(*run, range(3, 6))
    assert distance(first[0], second[0]) == 0


def test_a_rate_below_zero_is_saved_and_loaded_and_only_a_step_is_refused():
    model = network()
    opt = with_muon(model)
    train(
        model,
        opt,
        range(10),
        torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, 10, anneal_strategy="linear"),
    )
    assert opt.param_groups[0]["lr"] < 0
    opt.load_state_dict(through_a_file(opt.state_dict()))
    for each in opt, pickle.loads(pickle.dumps(opt)):
        with pytest.raises(ValueError, match="lr is -"):
            each.step()


@pytest.mark.parametrize("carries_state", [False, True])
def test_a_parameter_that_is_replaced_20_times_leaves_one(carries_state):
    opt, watched = Optimizer([nn.Parameter(torch.zeros(1))], spanstep.AdamW()), []
    for size in range(2, 22):
        params = opt.param_groups[0]["params"]
        params[0].grad = torch.ones_like(params[0])
        opt.step()
        watched += [weakref.ref(params[0]), weakref.ref(opt.state[params[0]]["exp_avg"])]
        old, params[0] = params[0], nn.Parameter(torch.zeros(size))
        if carries_state:
            opt.state[params[0]] = {
                key: value.new_ones(size) if value.dim() else value
                for key, value in opt.state.pop(old).items()
            }
    del old
    params[0].grad = torch.ones(21)
    opt.step()
    gc.collect()
    assert not any(each() is not None for each in watched)
    assert [state["step"] for state in opt.state_dict()["state"].values()] == [
        21 if carries_state else 1
    ]


def test_a_parameter_that_leaves_its_group_for_a_while_keeps_its_state():
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    opt = Optimizer(params, spanstep.AdamW())
    for param in params:
        param.grad = torch.ones(1)
    for listed in params, params[:1], params:
        opt.param_groups[0]["params"] = listed
        opt.step()
    assert [opt.state[param]["step"] for param in params] == [3, 2]


def old_run():
    """That of tests/data/torch_0.4.pt. Never change it."""
    model = network().bfloat16()
    groups = [
        {"params": [model[3].weight], "rule": spanstep.Muon(), "fan_out": -1},
        {"params": [model[0].weight], "rule": spanstep.Adafactor(average_decay=0.5)},
        {"params": [model[0].bias, model[3].bias]},
    ]
    return model, Optimizer(groups, spanstep.ScheduleFreeAdamW(), max_grad_norm=1.0)


def steps_on_fixed_gradients(model, opt, steps):
    for step in steps:
        for param in model.parameters():
            param.grad = torch.arange(param.numel()).mul(step + 1.3).sin().view_as(param).bfloat16()
        opt.step()


@pytest.mark.parametrize("form", ["state_dict", "pickle"])
def test_what_version_0_4_stored_goes_on(form):
    stored = torch.load(DATA / "torch_0.4.pt", weights_only=False)
    model, opt = stored["pickle"]
    if form == "state_dict":
        weights, (model, opt) = model.state_dict(), old_run()
        model.load_state_dict(weights)
        opt.load_state_dict(stored["state_dict"])
    opt.load_state_dict(through_a_file(opt.state_dict()))
    steps_on_fixed_gradients(model, opt, range(3, 6))
    torch.testing.assert_close(model.state_dict(), stored["later"], rtol=0.01, atol=1e-5)
    torch.testing.assert_close(
        opt.average(model[0].weight), stored["average"], rtol=0.01, atol=1e-5
    )
