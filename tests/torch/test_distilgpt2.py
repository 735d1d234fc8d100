"""Downloads a model of 350 MB."""

import io

import spanstep
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXT = "A library of optimizers is judged by the runs that finish, and by those that resume."


def fine_tune(model, opt, steps):
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    losses = []
    for _ in range(steps):
        opt.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        opt.step()
        losses.append(loss.item())
    return losses


def start():
    model = AutoModelForCausalLM.from_pretrained(NAME)
    rule = spanstep.AdamW(lr=5e-5, weight_decay=0.01)
    return model, spanstep.torch.Optimizer(model.named_parameters(), rule)


def start_reference():
    model = AutoModelForCausalLM.from_pretrained(NAME)
    return model, torch.optim.AdamW(model.parameters(), lr=5e-5)


def distance(a, b):
    pairs = zip(a.parameters(), b.parameters(), strict=True)
    return max((x - y).abs().max().item() for x, y in pairs)


def test_it_fine_tunes_and_resumes_with_the_same_bits():
    model, opt = start()
    losses = fine_tune(model, opt, 5)
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, file)
    losses += fine_tune(model, opt, 5)
    assert losses[-1] < losses[0] / 2

    resumed, opt = start()
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    resumed.load_state_dict(saved.pop("model"))
    opt.load_state_dict(saved.pop("optimizer"))
    file.close()
    fine_tune(resumed, opt, 5)
    assert distance(model, resumed) == 0


def test_on_the_same_gradients_every_weight_follows_torch():
    model, opt = start()
    reference, theirs = start_reference()

    def step_reference(*_):
        for own, other in zip(model.parameters(), reference.parameters(), strict=True):
            other.grad = own.grad
        theirs.step()

    opt.register_step_pre_hook(step_reference)
    fine_tune(model, opt, 10)
    assert distance(model, reference) < 1e-4


def test_a_run_on_its_own_gradients_follows_torch():
    model, opt = start()
    reference, theirs = start_reference()
    torch.testing.assert_close(
        fine_tune(model, opt, 10), fine_tune(reference, theirs, 10), rtol=0, atol=1e-4
    )
    # Softmax cancels a key's bias, so its gradient is rounding noise, which Adam scales up to whole
    # steps. PyTorch's fused and unfused AdamW part there too.
    for block in (*model.transformer.h, *reference.transformer.h):
        _, key_bias, _ = block.attn.c_attn.bias.detach().chunk(3)
        key_bias.zero_()
    assert distance(model, reference) < 1e-4
