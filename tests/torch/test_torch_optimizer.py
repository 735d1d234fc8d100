import copy
import io

import pytest
import spanstep
import torch
from torch import nn

ADAMW = spanstep.AdamW(lr=0.01, weight_decay=0.01)
Optimizer = spanstep.torch.Optimizer


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 32), nn.Linear(32, 32)
    layers[4].weight = layers[3].weight
    return nn.Sequential(*layers)


def train(model, opt, steps, scheduler=None):
    def closure():
        opt.zero_grad()
        loss = model(x.to(model[0].weight.dtype)).sub(1).square().mean()
        loss.backward()
        return loss

    for step in steps:
        x = torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(step))
        assert opt.step(closure) > 0
        if scheduler:
            scheduler.step()


def distance(a, b):
    pairs = zip(a.parameters(), b.parameters(), strict=True)
    return max((x.double() - y.double()).abs().max().item() for x, y in pairs)


def with_muon(model, **options):
    hidden, rest = ([p for p in model.parameters() if (p.dim() > 1) == on] for on in (True, False))
    groups = [{"params": hidden, "rule": spanstep.Muon(lr=0.02)}, {"params": rest}]
    return Optimizer(groups, ADAMW, max_grad_norm=1.0, **options)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_adamw_follows_torch_through_a_scheduler_and_a_later_group(layout):
    models = network(), network()
    for model, make in zip(
        models, (lambda p: Optimizer(p, ADAMW), lambda p: torch.optim.AdamW(p, 0.01)), strict=True
    ):
        opt = make(model[0].parameters())
        model.to(memory_format=layout)
        train(model, opt, range(5))
        opt.add_param_group({"params": model[3:].parameters(), "betas": (0.8, 0.9), "eps": 1e-6})
        train(model, opt, range(100), torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, 100))
    assert distance(*models) < 1e-4 < distance(models[0], network())


def test_a_group_has_the_options_of_its_own_rule():
    model = network()
    opt = with_muon(model)
    muon, adamw = opt.param_groups
    assert (muon["lr"], muon["weight_decay"], adamw["lr"]) == (0.02, 0.1, 0.01)
    assert "eps" not in muon
    adamw["beta2"] = 0.5
    train(model, opt, range(1), torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, 9, max_momentum=0.9))
    assert muon["momentum"] == adamw["beta1"] == 0.9 and adamw["beta2"] == 0.5
    for wrong, message in ({"momentum": 0.9}, "no option momentum"), ({"lr": -1}, "lr is -1"):
        with pytest.raises(ValueError, match=message):
            opt.add_param_group({"params": [nn.Parameter(torch.ones(1))], **wrong})
    assert len(opt.param_groups) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_and_is_copied_with_the_same_bits(dtype):
    model = network().to(dtype)
    opt = with_muon(model, state_dtype="bf16")
    opt.param_groups[0]["lr"] = torch.tensor(0.03)
    train(model, opt, range(5))
    file = io.BytesIO()
    torch.save(opt.state_dict(), file)
    file.seek(0)
    resumed = copy.deepcopy(model)
    resumed_opt = with_muon(resumed, state_dtype="bf16")
    resumed_opt.load_state_dict(torch.load(file, weights_only=True))
    runs = (model, opt), (resumed, resumed_opt), copy.deepcopy((model, opt))
    for run in runs:
        train(*run, range(5, 10))
    assert distance(model, resumed) == distance(model, runs[2][0]) == 0


def test_a_state_dict_that_does_not_fit_changes_nothing():
    weights, other = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(4))
    opt, other_opt = Optimizer([weights], ADAMW), Optimizer([other], spanstep.AdamW(lr=5))
    for param, each in (weights, opt), (other, other_opt):
        param.grad = torch.ones_like(param)
        each.step()
    before = copy.deepcopy(opt.state_dict())
    with pytest.raises(ValueError, match="shape"):
        opt.load_state_dict(other_opt.state_dict())
    edited = opt.state_dict()
    edited["param_groups"][0]["betas"] = 0.5, 0.999
    with pytest.raises(ValueError, match="beta1 0.9, but"):
        opt.load_state_dict(edited)
    with pytest.raises(ValueError, match="option dampening, which adamw has not"):
        opt.load_state_dict(torch.optim.SGD([weights]).state_dict())
    edited = copy.deepcopy(before)
    del edited["state"][0]["exp_avg_sq"]
    with pytest.raises(ValueError, match="lacks exp_avg_sq"):
        opt.load_state_dict(edited)
    torch.testing.assert_close(opt.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert opt.param_groups[0]["lr"] == 0.01


def test_deleting_a_parameters_state_resets_it():
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    opt = Optimizer(params, spanstep.Sgd(lr=1, momentum=0.5))
    for param in params:
        param.grad = torch.ones(1)
    opt.step()
    del opt.state[params[0]]
    opt.step()
    assert [param.item() for param in params] == [-2, -2.5]


def test_bf16_weights_keep_small_steps():
    weights = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
    opt = Optimizer([weights], spanstep.Sgd(lr=1e-3))
    weights.grad = torch.ones_like(weights)
    for _ in range(250):
        opt.step()
    assert (weights == 0.75).all()


def test_sparse_gradients_follow_sparse_adam():
    tables = [nn.Embedding.from_pretrained(torch.ones(9, 4), False, sparse=True) for _ in range(2)]
    ours = Optimizer(tables[0].parameters(), spanstep.AdamW(eps_mode="raw"))
    for table, opt in (
        (tables[0], ours),
        (tables[1], torch.optim.SparseAdam(tables[1].parameters())),
    ):
        for step in range(20):
            opt.zero_grad()
            table(torch.tensor([step % 7, 2, 2])).square().sum().backward()
            opt.step()
    assert distance(*tables) < 1e-6 and tables[0].weight[2, 0] < 0.99


def test_each_step_takes_the_tensors_as_they_are_then():
    weights = nn.Parameter(torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last))
    opt = Optimizer([weights], spanstep.Sgd(lr=1))
    gradient = torch.arange(24.0).view(2, 3, 2, 2)
    weights.grad = gradient
    opt.step()
    weights.data = weights.data.clone()
    weights.grad = (-1j * gradient).conj().imag
    loss = weights.square().sum()
    opt.step()
    assert torch.equal(weights, -2 * gradient)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    weights.grad = gradient * torch.nan
    with pytest.warns(RuntimeWarning, match="group 0, parameter 0"):
        opt.step()
    assert not opt.last_report.applied and torch.equal(weights, -2 * gradient)
    weights.data, weights.grad = weights.data.double(), None
    weights.grad = torch.ones_like(weights)
    opt.step()
    assert torch.equal(weights, -2 * gradient.double() - 1)


def test_weights_in_a_mapped_file_need_not_be_aligned():
    saved = None
    for expected in -1, -1.5:  # The second run resumes the first.
        weights = nn.Parameter(torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1))
        weights.grad = torch.ones(4)
        opt = Optimizer([weights], spanstep.Sgd(lr=1, momentum=0.5))
        if saved:
            opt.load_state_dict(saved)
        opt.step()
        saved = opt.state_dict()
        assert (weights == expected).all()


def test_the_average_is_a_new_tensor():
    weights = nn.Parameter(torch.zeros(1))
    opt = Optimizer([weights], spanstep.Sgd(lr=1, average_decay=0.5))
    weights.grad = torch.ones(1)
    opt.step(), opt.step()
    assert (opt.average(weights).item(), weights.item()) == (-1.5, -2)


def test_a_model_that_is_converted_in_mid_run_goes_on():
    models = network(), network()
    for model in models:
        opt = with_muon(model)
        train(model, opt, range(3))
        if model is models[1]:
            model.to(torch.float64, memory_format=torch.channels_last)
        train(model, opt, range(3, 6))
    assert distance(*models) < 1e-4
