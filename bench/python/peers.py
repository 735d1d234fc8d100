"""Times spanstep's optimizers beside PyTorch's and ggml's, on the matrices of GPT-2 small."""

import argparse
import ctypes
import os
from contextlib import ExitStack
from html import escape
from pathlib import Path
from typing import Any

import torch

import ggml
from binding import Handle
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
    return lambda: (tensors, handle("step", None, None))


def bar_chart(title: str, bars: dict[str, float]) -> str:
    unit = 330 / max(bars.values())
    parts = [
        f"<svg xmlns='http://www.w3.org/2000/svg' width='800' height='{50 + 28 * len(bars)}' "
        "font-family='sans-serif' font-size='13'><rect width='100%' height='100%' fill='white'/>",
        f"<text x='10' y='22' font-size='15'>{escape(title)}</text>",
    ]
    for row, (name, ratio) in enumerate(bars.items()):
        top, width = 40 + 28 * row, unit * ratio
        parts += [
            f"<text x='390' y='{top + 15}' text-anchor='end'>{escape(name)}</text>",
            f"<rect x='400' y='{top}' width='{width:.1f}' height='20' fill='#0072b2'/>",
            f"<text x='{406 + width:.1f}' y='{top + 15}'>{ratio:.2f}x</text>",
        ]
    parts.append(f"<path d='M{400 + unit:.1f} 34 v{28 * len(bars) + 4}' stroke='#d55e00'/></svg>\n")
    return "\n".join(parts)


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

    def contest(job: str, rule: str, shapes: Shapes, peers: dict[str, Action], **more: Any) -> None:
        options = {"threads": args.threads, "check_finite": False} | more
        with ExitStack() as stack:
            handle = stack.enter_context(Handle(library, "optimizer", **options))
            seconds = race({"spanstep": spanstep(handle, rule, shapes)} | peers)
        values = sum(rows * columns for rows, columns in shapes)
        for name, time in seconds.items():
            ratio = time / seconds["spanstep"]
            print(f"{job:22} {name:32} {1e9 * time / values:10.3f} {ratio:8.2f}x", flush=True)
            # Where a CPU emulates bf16, or calls dominate, a ratio would dwarf all the others.
            if name != "spanstep" and ratio < 10:
                ratios[f"{job}: {name}"] = ratio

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
    if args.chart:
        args.chart.write_text(bar_chart("A peer's time for a step, over spanstep's", ratios))


if __name__ == "__main__":
    main()
