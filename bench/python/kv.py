"""Runs the attention of real language models through the KV cache, and through its rivals."""

import argparse
import math
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import spanstep
import torch
import transformers

from charts import Points, error_chart
from kv_codecs import Codec, Layer, all_codecs

ROOT = Path(__file__).resolve().parents[2]
MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "EleutherAI/pythia-160m",
    "EleutherAI/gpt-neo-125m",
]
LONGEST_WINDOW = 1024
SHORTEST_WINDOW = 416  # Three pages close in it, so one is followed by a whole page's tokens.


@dataclass
class Tally:
    bits: float = 0
    loss: float = 0
    divergence: float = 0
    errors: dict[object, float] = field(default_factory=lambda: defaultdict(float))
    signals: dict[object, float] = field(default_factory=lambda: defaultdict(float))

    def error(self) -> float:
        """Each layer counts alike, however large its outputs are."""
        return statistics.mean(self.errors[layer] / self.signals[layer] for layer in self.errors)


class Attention:
    """Stands in for a model's attention."""

    codec: Codec | None = None
    tally = Tally()

    def run(self, module: Any, layer: Layer) -> torch.Tensor:
        out = exact = layer.exact()
        if self.codec:
            out, bits = self.codec(layer)
            self.tally.bits = max(self.tally.bits, bits)
            self.tally.errors[module] += (out - exact).square().sum().item()
            self.tally.signals[module] += exact.square().sum().item()
        return out

    def __call__(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **more: Any
    ) -> tuple[torch.Tensor, None]:
        if more.get("softcap"):
            raise SystemExit("error: the model caps its scores, which this benchmark does not")
        scale = more.get("scaling") or k.shape[-1] ** -0.5
        layer = Layer(q[0] * scale, k[0], v[0], more.get("sliding_window") or 0)
        return self.run(module, layer).transpose(0, 1).contiguous()[None], None

    def gpt_neo(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
    ) -> tuple[torch.Tensor, None]:
        window = module.config.window_size if module.attention_type == "local" else 0
        return self.run(module, Layer(q[0], k[0], v[0], window))[None], None


def load_model(name: str, attention: Attention) -> Any:
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    if transformers.AutoConfig.from_pretrained(name).model_type != "gpt_neo":
        transformers.AttentionInterface.register("quantized", attention)
        return load(attn_implementation="quantized")
    # This family predates the interface.
    model = load(attn_implementation="eager")
    for block in model.transformer.h:
        block.attn.attention._attn = partial(attention.gpt_neo, block.attn.attention)
    return model


def windows_of(name: str, config: Any, text: str, most: int) -> torch.Tensor:
    """[windows, 1, tokens]"""
    length = min(LONGEST_WINDOW, getattr(config, "max_position_embeddings", LONGEST_WINDOW))
    if length < SHORTEST_WINDOW:
        raise SystemExit(f"error: {name} reads {length} tokens, but {SHORTEST_WINDOW} are needed")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    if len(tokens) < length:
        raise SystemExit(f"error: the text has {len(tokens)} tokens, but a window is {length}")
    count = min(most, len(tokens) // length)
    return torch.tensor(tokens[: count * length]).view(count, 1, length)


def evaluate(name: str, text: str, most_windows: int, codecs: dict[str, Codec]) -> Points:
    attention = Attention()
    model = load_model(name, attention)
    windows = windows_of(name, model.config, text, most_windows)
    tallies = {row: Tally() for row in ["float32", *codecs]}
    for ids in windows:
        for row, tally in tallies.items():
            print(f"{name}: {row}", file=sys.stderr)
            attention.codec, attention.tally = codecs.get(row), tally
            logs = model(ids, use_cache=False).logits[0, :-1].log_softmax(-1)
            if row == "float32":
                exact_logs, exact_odds = logs, logs.exp()
            tally.loss -= logs.gather(1, ids[0, 1:, None]).mean().item() / len(windows)
            gaps = (exact_logs - logs).mul_(exact_odds)
            tally.divergence += gaps.sum(1).mean().item() / len(windows)

    print(f"\n{name}, {len(windows)} x {windows.shape[2]} tokens\n")
    print("| Codec | Bits a value | Perplexity | KL divergence | Attention error |")
    print("| --- | --- | --- | --- | --- |")
    print(f"| float32 | 32 | {math.exp(tallies.pop('float32').loss):.3f} | 0 | 0 |")
    for row, t in tallies.items():
        figures = f"{math.exp(t.loss):.3f} | {t.divergence:.2e} | {t.error():.2e}"
        print(f"| {row} | {t.bits:.2f} | {figures} |", flush=True)
    return {row: (t.bits, t.error()) for row, t in tallies.items()}


def print_memory() -> None:
    """Of a cache that observes, and has just decoded a token of four query heads a KV head."""
    lengths, heads = (256, 1024, 4096, 16384), 8
    print(f"Allocated bits a value, with {heads} KV heads\n")
    print("| `head_dim` | `open_dtype` | " + " | ".join(f"{n:,} tokens" for n in lengths) + " |")
    print("| --- " * (2 + len(lengths)) + "|")
    for dim, dtype in (64, "f32"), (64, "f16"), (128, "f32"), (128, "f16"):
        queries, cells = torch.randn(4 * heads, dim), []
        cache = spanstep.KvCache(kv_heads=heads, head_dim=dim, open_dtype=dtype)
        cache.observe(queries)
        for length in lengths:
            cache.append(*torch.randn(2, heads, length - cache.tokens, dim))
            cache.attend(queries, 1.0)
            cells.append(8 * cache.allocated_bytes / (2 * heads * length * dim))
        print(f"| {dim} | {dtype} | " + " | ".join(f"{bits:.2f}" for bits in cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run kv", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="the manual, if not given")
    parser.add_argument(
        "--model", action="append", help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--windows", type=int, default=2, help=f"of up to {LONGEST_WINDOW} tokens")
    parser.add_argument("--plot", type=Path, default=ROOT / "build/kv.svg", metavar="FILE")
    args = parser.parse_args()
    if args.windows < 1:
        parser.error(f"--windows is {args.windows}, but must be at least 1")
    try:
        files = [args.text] if args.text else sorted(ROOT.glob("docs/*.md"))
        text = "".join(file.read_text("utf-8-sig", "replace") for file in files)
    except OSError as error:
        parser.error(str(error))
    torch.set_grad_enabled(False)
    print_memory()
    panels = {}
    for name in args.model or MODELS:
        try:
            panels[name] = evaluate(name, text, args.windows, all_codecs())
        except OSError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    if not panels:
        raise SystemExit("error: no model could be loaded")
    args.plot.write_text(error_chart(panels))
    print(f"\nThe plot is in {args.plot}")


if __name__ == "__main__":
    main()
