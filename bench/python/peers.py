"""Times spanstep's optimizers beside PyTorch's and ggml's, on the matrices of GPT-2 small."""

import argparse
import ctypes
import os
from pathlib import Path
from typing import Any

import torch

import ggml
from binding import Handle
from charts import ratio_chart
from timing import Action, race

BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
Shapes = list[tuple[int, int]]


def parameters(shapes: Shapes) -> list[torch.Tensor]:
    tensors = [0.02 * torch.randn(shape) for shape in shapes]
    for tensor in tensors:
        tensor.grad = 0.01 * torch.randn(tensor.shape)
    return tensors


def torch_adamw(shapes: Shapes, clips: bool = False) -> Action:
    tensors = parameters(shapes)
    optimizer = torch.optim.AdamW(tensors, fused=True)

    def step() -> None:
        if clips:
            torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        optimizer.step()

    return step


def torch_muon_in_float32(shapes: Shapes) -> Action:
    pairs = [(tensor, torch.zeros(tensor.shape)) for tensor in parameters(shapes)]

    def step() -> None:
        for weights, average in pairs:
            assert weights.grad is not None
            blend = torch.lerp(weights.grad, average.lerp_(weights.grad, 0.05), 0.95)
            rows, columns = weights.shape
            wide = blend.T if rows > columns else blend
            wide = wide / (torch.linalg.norm(wide) + 1e-7)
            for _ in range(5):
                square = wide @ wide.T
                square = torch.addmm(square, square, square, beta=-4.775, alpha=2.0315)
                wide = torch.addmm(wide, square, wide, beta=3.4445)
            rate = 0.01 * max(1, rows / columns) ** 0.5
            weights.mul_(0.999).sub_(wide.T if rows > columns else wide, alpha=rate)

    return step


def ggml_adamw(folder: Path, shapes: Shapes, threads: int) -> Action:
    context = ggml.Ggml(folder, 512)
    # lr, the betas, eps, weight decay and the two bias corrections.
    scalars = context.tensor(torch.tensor([1e-3, 0.9, 0.999, 1e-8, 0.01, 1, 1]))
    steps = []
    for tensor in parameters(shapes):
        assert tensor.grad is not None
        weights, gradient = context.tensor(tensor), context.tensor(tensor.grad)
        moments = [context.tensor(torch.zeros(tensor.shape)) for _ in range(2)]
        context.base.ggml_set_param(weights)
        steps.append(context("opt_step_adamw", weights, gradient, *moments, scalars))
    return context.runner(steps, threads)


def spanstep(handle: Handle, rule: str, shapes: Shapes) -> Action:
    tensors = parameters(shapes)
    handle("add_group", {"rule": rule, "weight_decay": 0.01}, None)
    for index, tensor in enumerate(tensors):
        handle("add_param", 0, f"matrix{index}", tensor, None)
        handle("set_grad", index, tensor.grad)

    def step(alive: object = tensors) -> None:
        handle("step", None, None)

    return step


def attention(cache: Handle, folder: Path | None, threads: int) -> tuple[dict[str, Action], int]:
    """One decoding step of 32 query heads on 8 KV heads, and the cached values that it reads."""
    keys, values = torch.randn(2, 8, 16384, 128)
    queries, out, scale = torch.randn(32, 128), torch.empty(32, 128), 128**-0.5
    cache("append", keys, values)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    actions: dict[str, Action] = {
        "spanstep": lambda: cache("attend", queries, scale, out),
        "PyTorch in float32": lambda: sdpa(queries.view(1, 8, 4, 128), keys[None], values[None]),
    }
    if folder:
        context = ggml.Ggml(folder, 1024)
        inputs = context.tensor(queries[:, None]), context.q4_0(keys), context.q4_0(values)
        result = context("flash_attn_ext", *inputs, None, *map(ctypes.c_float, (scale, 0, 0)))
        actions["ggml on Q4_0"] = context.runner([result], threads)
    return actions, 2 * keys.numel()


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run peers", description=__doc__)
    parser.add_argument("library", help=argparse.SUPPRESS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--ggml", type=Path, metavar="FOLDER", help="that holds libggml-cpu.so")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="for the ratios, as SVG")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    library = ctypes.CDLL(args.library)
    ratios: dict[str, float] = {}

    def compare(job: str, actions: dict[str, Action], values: int) -> None:
        seconds = race(actions)
        for name, time in seconds.items():
            ratio = time / seconds["spanstep"]
            print(f"{job:22} {name:32} {1e9 * time / values:10.3f} {ratio:8.2f}x", flush=True)
            # Where a CPU emulates bf16, or calls dominate, a ratio would dwarf all the others.
            if name != "spanstep" and ratio < 10:
                ratios[f"{job}: {name}"] = ratio

    def contest(job: str, rule: str, shapes: Shapes, peers: dict[str, Action], **more: Any) -> None:
        options = {"threads": args.threads, "check_finite": False} | more
        with Handle(library, "optimizer", **options) as handle:
            ours = {"spanstep": spanstep(handle, rule, shapes)}
            compare(job, ours | peers, sum(rows * columns for rows, columns in shapes))

    print(f"PyTorch {torch.__version__}, {args.threads} threads")
    print(f"{'job':22} {'program':32} {'ns/value':>10} {'ratio':>9}")
    large, small = 4 * BLOCK, 1000 * [(1, 256)]
    peers = {"PyTorch fused": torch_adamw(large)}
    if folder := ggml.find(args.ggml):
        peers["ggml"] = ggml_adamw(folder, large, args.threads)
    else:
        print("ggml is left out: install llama-cpp-python, or give --ggml FOLDER")
    contest("AdamW", "adamw", large, peers)
    peers = {"PyTorch clip and fused": torch_adamw(large, clips=True)}
    contest("AdamW with clipping", "adamw", large, peers, check_finite=True, max_grad_norm=1)
    contest("AdamW, 1000 x 256", "adamw", small, {"PyTorch fused": torch_adamw(small)})
    contest("Muon", "muon", BLOCK, {"PyTorch in float32": torch_muon_in_float32(BLOCK)})
    if hasattr(torch.optim, "Muon"):
        square = BLOCK[1:2]
        peers = {"torch.optim.Muon (bf16)": torch.optim.Muon(parameters(square)).step}
        contest("Muon, 768 x 768", "muon", square, peers)
    with Handle(library, "kv", kv_heads=8, head_dim=128, threads=args.threads) as cache:
        compare("Attention", *attention(cache, folder, args.threads))
    if args.chart:
        args.chart.write_text(ratio_chart("A peer's time for a step, over spanstep's", ratios))


if __name__ == "__main__":
    main()
