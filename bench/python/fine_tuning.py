"""Fine-tunes a model through Trainer in several ways, and compares memory, time and loss."""

import argparse
import multiprocessing
import os
import resource
import tempfile
from pathlib import Path
from typing import Any

import spanstep
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M"
LEAN = {"half_weights": "stochastic", "state_dtype": "i8"}
# The weights' type, the rule, and spanstep's options or None for PyTorch's fused AdamW.
WAYS: dict[str, tuple[torch.dtype, str, dict[str, Any] | None]] = {
    "PyTorch's AdamW, float32": (torch.float32, "adamw", None),
    "PyTorch's AdamW, bf16": (torch.bfloat16, "adamw", None),
    "AdamW, bf16": (torch.bfloat16, "adamw", {}),
    "+ stochastic": (torch.bfloat16, "adamw", {"half_weights": "stochastic"}),
    "+ i8": (torch.bfloat16, "adamw", LEAN),
    "+ step_in_backward": (torch.bfloat16, "adamw", LEAN | {"step_in_backward": True}),
    "Muon, with all three": (torch.bfloat16, "muon", LEAN | {"step_in_backward": True}),
}


def model_of(dtype: torch.dtype, layers: int | None) -> Any:
    if layers is None:
        return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def optimizer_of(model: Any, rule: str, options: dict[str, Any] | None) -> Any:
    if options is None:
        return torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    adamw = spanstep.AdamW(lr=1e-4)
    if rule == "adamw":
        return spanstep.torch.Optimizer(model, adamw, **options)
    muon = spanstep.Muon(lr=1e-4, weight_decay=0, scale="match_rms")
    return spanstep.torch.Optimizer(model, muon, partner=adamw, **options)


def run(way: str | None, args: argparse.Namespace) -> tuple[int, int, float, float]:
    """Gives the weights, the peak's bytes, seconds a step and the loss.

    With no way, only one norm is trained, and the weights are left out of the peak.
    """
    dtype, rule, options = WAYS[way or "PyTorch's AdamW, bf16"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(args.text.read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 128, 128)]
    model = model_of(dtype, args.layers)
    weights = sum(param.numel() for param in model.parameters())
    if way is None:
        model.requires_grad_(False).model.layers[0].input_layernorm.requires_grad_()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
        arguments = transformers.TrainingArguments(
            folder, max_steps=args.steps, max_grad_norm=0, use_cpu=True, disable_tqdm=True, **sizes
        )
        optimizers = optimizer_of(model, rule, options), None
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows[32:], optimizers=optimizers
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"] / args.steps
        loss = float("nan") if args.layers else trainer.evaluate(rows[:32])["eval_loss"]
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return weights, peak - (2 * weights if way is None else 0), seconds, loss


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run fine_tuning", description=__doc__)
    parser.add_argument("--text", type=Path, required=True, metavar="FILE")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--layers", type=int, help="of a random model; 14 have a billion weights")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    args = parser.parse_args()
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        weights, floor, _, _ = pool.apply(run, (None, args))
        print(
            f"{weights:,} weights. The interpreter and the activations take {floor / 1e6:.0f} MB.\n"
        )
        print("| Way | Peak, MB | Bytes a weight beyond those | Seconds a step | Validation loss |")
        print("| --- " * 5 + "|")
        for way in args.ways:
            _, peak, seconds, loss = pool.apply(run, (way, args))
            cells = (
                f"{peak / 1e6:.0f} | {(peak - floor) / weights:.2f} | {seconds:.2f} | {loss:.4f}"
            )
            print(f"| {way} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
