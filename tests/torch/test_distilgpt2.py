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


def distance(a, b):
    pairs = zip(a.parameters(), b.parameters(), strict=True)
    return max((x - y).abs().max().item() for x, y in pairs)


def test_it_fine_tunes_as_torch_does_and_resumes_with_the_same_bits():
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
    del resumed, opt

    reference = AutoModelForCausalLM.from_pretrained(NAME)
    fine_tune(reference, torch.optim.AdamW(reference.parameters(), lr=5e-5), 10)
    assert distance(model, reference) < 1e-4
