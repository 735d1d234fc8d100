"""Times spanstep's optimizers beside PyTorch's and ggml's, on the matrices of GPT-2 small."""

import argparse
import ctypes
import os
from pathlib import Path
from typing import Any

os.environ["KMP_BLOCKTIME"] = "5"  # Milliseconds that idle threads spin; by default, past a turn.

import spanstep
import torch

import ggml
from charts import ratio_chart
from timing import Action, race, turn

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


def our_step(rule: spanstep.Rule, shapes: Shapes, **options: Any) -> Action:
    state_dtype = options.pop("state_dtype", "f32")
    optimizer = spanstep.Optimizer(**options)
    group = optimizer.add_group(rule, state_dtype=state_dtype)
    for index, tensor in enumerate(parameters(shapes)):
        optimizer.add(group, f"matrix{index}", tensor, tensor.grad)
    return optimizer.step


def ggml_attention(
    folder: Path, threads: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> dict[str, Action]:
    """Query heads may come one by one, as in llama.cpp, or grouped as the rows of their KV head.
    For each, the fastest of ggml's ways: any type, with flash attention or with two products."""
    context, scale = ggml.Ggml(folder, 1024), ctypes.c_float(keys.shape[-1] ** -0.5)
    zero = ctypes.c_float(0)
    stored = {kind: [context.quantized(kind, x) for x in (keys, values)] for kind in ggml.TYPES}
    transposed_values = context.quantized("F16", values.mT.contiguous())
    shapes = {"": queries[:, None], ", grouped": queries.unflatten(0, (len(keys), -1))}
    fastest = {}
    for grouping, shaped in shapes.items():
        q, paths = context.tensor(shaped), {}
        for kind, (k, v) in stored.items():
            flash = context("flash_attn_ext", q, k, v, None, scale, zero, zero)
            weights = context("soft_max_ext", context("mul_mat", k, q), None, scale, zero)
            products = context("mul_mat", transposed_values, weights)
            paths[f"ggml, {kind} flash{grouping}"] = context.runner([flash], threads)
            paths[f"ggml, {kind} keys{grouping}"] = context.runner([products], threads)
        _, name = min((turn(path), name) for name, path in 3 * [*paths.items()])
        fastest[name] = paths[name]
    return fastest


def attention(folder: Path | None, threads: int) -> tuple[Action, dict[str, Action], int]:
    """One decoding step of 32 query heads on 8 KV heads, and the cached values that it reads."""
    keys, values = torch.randn(2, 8, 16384, 128)
    queries, scale = torch.randn(32, 128), 128**-0.5
    cache = spanstep.KvCache(kv_heads=8, head_dim=128, threads=threads)
    cache.append(keys, values)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    actions: dict[str, Action] = {
        "PyTorch in float32": lambda: sdpa(queries.view(1, 8, 4, 128), keys[None], values[None]),
    }
    if folder:
        actions |= ggml_attention(folder, threads, queries, keys, values)
    return lambda: cache.attend(queries, scale), actions, 2 * keys.numel()


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run peers", description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--ggml", type=Path, metavar="FOLDER", help="that holds libggml-cpu.so")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="for the ratios, as SVG")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    ratios: dict[str, float] = {}

    def compare(job: str, ours: Action, peers: dict[str, Action], values: int) -> None:
        for name, theirs in peers.items():
            mine, other, ratio = race(ours, theirs)
            times = f"{1e9 * mine / values:8.3f} {1e9 * other / values:8.3f}"
            print(f"{job:22} {name:28} {times} {ratio:7.2f}x", flush=True)
            if ratio < 10:  # Where calls dominate, a ratio would dwarf all the others.
                ratios[f"{job}: {name}"] = ratio

    def contest(
        job: str, rule: spanstep.Rule, shapes: Shapes, peers: dict[str, Action], **options: Any
    ) -> None:
        ours = our_step(rule, shapes, threads=args.threads, **options)
        compare(job, ours, peers, sum(rows * columns for rows, columns in shapes))

    print(f"PyTorch {torch.__version__}, {args.threads} threads; times are in ns a value")
    print(f"{'job':22} {'peer':28} {'ours':>8} {'theirs':>8} {'ratio':>8}")
    large, small, adamw = 4 * BLOCK, 1000 * [(1, 256)], spanstep.AdamW(weight_decay=0.01)
    peers = {"PyTorch fused": torch_adamw(large)}
    contest("AdamW, guard off", adamw, large, peers, check_finite=False)
    contest("AdamW, 8-bit state", adamw, large, peers, state_dtype="i8")
    if folder := ggml.find(args.ggml):
        peers["ggml"] = ggml_adamw(folder, large, args.threads)
    else:
        print("ggml is left out: install llama-cpp-python, or give --ggml FOLDER")
    contest("AdamW", adamw, large, peers)
    peers = {"PyTorch clip and fused": torch_adamw(large, clips=True)}
    contest("AdamW with clipping", adamw, large, peers, max_grad_norm=1)
    contest("AdamW, 1000 x 256", adamw, small, {"PyTorch fused": torch_adamw(small)})
    peers = {"PyTorch": torch.optim.Adafactor(parameters(large)).step}
    contest("Adafactor", spanstep.Adafactor(), large, peers)
    peers = {"PyTorch in float32": torch_muon_in_float32(BLOCK)}
    # PyTorch's own Muon is in bf16, and a hundred times slower on a CPU that emulates that.
    if hasattr(torch.optim, "Muon") and "bf16" in Path("/proc/cpuinfo").read_text():
        peers["torch.optim.Muon"] = torch.optim.Muon(parameters(BLOCK)).step
    contest("Muon", spanstep.Muon(), BLOCK, peers)
    contest("Muon by Newton-Schulz", spanstep.Muon(method="newton_schulz"), BLOCK, peers)
    compare("Attention", *attention(folder, args.threads))
    if args.chart:
        args.chart.write_text(ratio_chart("A peer's time for a step, over spanstep's", ratios))


if __name__ == "__main__":
    main()
