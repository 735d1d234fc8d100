"""PyTorch's tensors in the plain optimizer."""

import copy

import pytest
import spanstep
import torch


def bound(weights, gradient):
    opt = spanstep.Optimizer()
    opt.add(opt.add_group(spanstep.Sgd(lr=1)), "w", weights, gradient)
    return opt


@pytest.mark.parametrize("convert", ["bfloat16", "double"])
def test_a_converted_weight_is_refused(convert):
    layer = torch.nn.Linear(512, 512)
    opt = bound(layer.weight, torch.ones(512, 512))
    getattr(layer, convert)()
    with pytest.raises(ValueError, match="must stay f32"):
        opt.step()


@pytest.mark.parametrize(
    "move",
    [
        lambda w: setattr(w, "data", w.data.clone()),
        lambda w: w.share_memory_(),
        lambda w: w.untyped_storage().resize_(1 << 22),
    ],
)
def test_the_present_storage_is_stepped(move):
    weights = torch.nn.Parameter(torch.ones(1 << 16))
    opt = bound(weights, torch.ones(1 << 16))
    move(weights)
    opt.step()
    assert not weights.any()


def test_a_freed_storage_is_refused():
    weights = torch.ones(1 << 16)
    opt = bound(weights, weights.clone())
    weights.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="freed or shrunk"):
        opt.step()


def test_a_bound_grad_follows_zero_grad_and_copies():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    layer(torch.ones(1)).backward()
    opt = bound(layer.weight, layer.weight.grad)
    layer.zero_grad()
    assert opt.step().stepped == 0
    twin, twin_opt = copy.deepcopy((layer, opt))
    for each, each_opt, x in (layer, opt, 3.0), (twin, twin_opt, 5.0):
        each(torch.tensor([x])).backward()
        each_opt.step()
    assert (layer.weight.item(), twin.weight.item()) == (-3, -5)


def test_backward_through_a_stepped_weight_is_torchs_error():
    weights = torch.nn.Parameter(torch.ones(3))
    loss = (weights * weights).sum()
    bound(weights, torch.ones(3)).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_negated_view_is_read_right_and_not_written():
    weights, negated = torch.zeros(3), torch.full((3,), 1j).conj().imag
    assert negated.is_neg()
    bound(weights, negated).step()
    assert (weights == 1).all()
    with pytest.raises(ValueError, match="negated"):
        bound(negated, None)
