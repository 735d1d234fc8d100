"""Under transformers' Trainer and under Lightning, themselves."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import spanstep
import torch
import transformers as hf
from lightning.pytorch.callbacks import LearningRateMonitor
from test_models import gpt2, with_partner
from test_torch_optimizer import Optimizer, distance, network, train

TOKENS = torch.randint(50, (32, 16), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
AVERAGED = [spanstep.ScheduleFreeAdamW(lr=0.02), spanstep.AdamW(lr=0.02, average_decay=0.8)]


def trainer_for(model, opt, folder, **options):
    usual = {
        "max_steps": 8,
        "per_device_train_batch_size": 4,
        "save_strategy": "no",
        "use_cpu": True,
    }
    usual |= {"lr_scheduler_type": "constant", "report_to": [], "disable_tqdm": True}
    arguments = hf.TrainingArguments(folder, **usual | options)
    return hf.Trainer(
        model, arguments, train_dataset=ROWS, eval_dataset=ROWS, optimizers=(opt, None)
    )


def averaged(model, opt):
    twin = copy.deepcopy(model)
    for own, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.data = opt.average(own)
    return twin


@pytest.mark.parametrize("rule", AVERAGED)
@pytest.mark.parametrize("evaluates", ["no", "steps"])
def test_trainer_evaluates_and_saves_the_average_and_resumes_with_the_same_bits(
    tmp_path, rule, evaluates
):
    plain = gpt2()
    trainer_for(plain, opt := Optimizer(plain, rule), tmp_path).train()
    expected = averaged(plain, opt)
    assert distance(plain, expected) > 1e-3
    loss = trainer_for(expected, None, tmp_path).evaluate()["eval_loss"]

    options = {
        "save_strategy": "steps",
        "save_steps": 4,
        "eval_strategy": evaluates,
        "eval_steps": 2,
    }
    for resumed in None, tmp_path / "checkpoint-4":
        model = gpt2()
        trainer = trainer_for(model, Optimizer(model, rule), tmp_path, **options)
        trainer.train(resume_from_checkpoint=resumed and str(resumed))
        assert (
            distance(hf.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-8"), expected) == 0
        )
        assert trainer.evaluate()["eval_loss"] == loss


@pytest.mark.parametrize("rule", AVERAGED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eval_and_saves_leave_no_trace_in_a_plain_loop(rule, dtype):
    alone, model = network().to(dtype), network().to(dtype)
    train(alone, Optimizer(alone, rule), range(9))
    opt = Optimizer(model, rule)
    train(model, opt, range(3))
    expected = averaged(model, opt)
    opt.eval(), opt.eval()
    assert distance(model, expected) == distance(averaged(model, opt), expected) == 0
    with pytest.raises(RuntimeError, match="evaluation mode"):
        opt.step()
    opt.train()
    train(model, opt, range(3, 6))
    stored = copy.deepcopy(opt.state_dict()), copy.deepcopy(model.state_dict())
    resumed = network().to(dtype)
    (resumed_opt := Optimizer(resumed, rule)).load_state_dict(stored[0])
    resumed.load_state_dict(stored[1])
    for run in (model, opt), (resumed, resumed_opt):
        train(*run, range(6, 9))
        assert distance(alone, run[0]) == 0


def test_a_schedule_free_average_that_is_copied_in_by_hand_is_turned_back():
    params = [torch.nn.Parameter(torch.zeros(3)) for _ in range(2)]
    for param in params:
        opt, param.grad = Optimizer([param], AVERAGED[0]), torch.ones(3)
        for step in range(20):
            opt.step()
            if param is params[1] and step % 5 == 3:
                param.data.copy_(opt.average(param))
    torch.testing.assert_close(*params)


def test_twenty_bad_steps_give_one_warning_that_names_the_parameter(tmp_path):
    model = gpt2()
    model.transformer.ln_f.bias.register_hook(lambda gradient: gradient * torch.nan)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer_for(model, with_partner(model), tmp_path, max_steps=20, max_grad_norm=0).train()
    (message,) = (str(each.message) for each in caught if "spanstep" in str(each.message))
    assert "transformer." in message and distance(model, gpt2()) == 0


class Lit(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.model, self.options = gpt2(), options

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return Optimizer(self, **self.options)


def fit(module, folder, epochs, resumed=None, **options):
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        logger=logger,
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS, 8), ckpt_path=resumed)
    return trainer


@pytest.mark.parametrize("rule", [spanstep.Adagrad(), spanstep.Adafactor()])
def test_lightning_logs_a_momentum_of_0_for_a_rule_without_one(tmp_path, rule):
    monitor = LearningRateMonitor(log_momentum=True)
    fit(Lit(rule=rule), tmp_path, 1, callbacks=[monitor])
    assert list(monitor.last_momentum_values.values()) == [0]


def test_lightning_resumes_with_the_same_bits(tmp_path):
    whole, first, second = (Lit(rule=spanstep.Muon(), partner=spanstep.AdamW()) for _ in range(3))
    fit(whole, tmp_path, 2)
    fit(second, tmp_path, 2, fit(first, tmp_path, 1).checkpoint_callback.best_model_path)
    assert distance(whole, second) == 0 < distance(whole, first)


def test_steps_in_backward_have_the_bits_of_plain_ones_under_trainer_and_lightning(tmp_path):
    models, norms = (gpt2(), gpt2()), []
    for model in models:
        opt = with_partner(model, step_in_backward=model is models[1])
        trainer = trainer_for(
            model, opt, tmp_path, max_grad_norm=0, lr_scheduler_type="linear", logging_steps=1
        )
        trainer.train()
        norms.append([entry["grad_norm"] for entry in trainer.state.log_history[:-1]])
        assert opt.last_report.stepped == len(list(model.parameters()))
    assert distance(*models) == 0 and norms[0] == pytest.approx(norms[1], rel=1e-4)
    modules = [Lit(rule=spanstep.AdamW(), step_in_backward=on) for on in (False, True)]
    for module in modules:
        fit(module, tmp_path, 1)
    assert distance(*modules) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_grad_norm": 0.01}, "clipped"),
        ({"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "accumulated"),
    ],
)
def test_steps_in_backward_refuse_what_they_cannot_do(tmp_path, options, cause):
    model = gpt2()
    with pytest.raises(ValueError, match="cannot honor max_grad_norm"):
        with_partner(model, step_in_backward=True, max_grad_norm=1.0)
    with pytest.raises(RuntimeError, match=f"cannot be {cause}"):
        trainer_for(model, with_partner(model, step_in_backward=True), tmp_path, **options).train()


def test_the_manuals_fine_tuning_program_trains_and_saves(tmp_path):
    program = Path(__file__).parents[2] / "docs" / "examples" / "fine_tune.py"
    (tmp_path / "text").write_text("A quarter of the memory is enough for this. " * 80)
    command = [sys.executable, program, tmp_path / "text", tmp_path, "1"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(result.stdout.rpartition("Validation loss:")[2]) < 1
    weights, state = (tmp_path / "checkpoint-1" / f for f in ("model.safetensors", "optimizer.pt"))
    assert 2.1 < 2 * state.stat().st_size / weights.stat().st_size < 2.2
