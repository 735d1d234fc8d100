"""Passes every layer's keys and values of real language models through each codec."""

import argparse
import ctypes
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from charts import Points, error_chart
from kv_codecs import PAGE_TOKENS, SINK_TOKENS, Codec, all_codecs

ROOT = Path(__file__).resolve().parents[2]
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
WINDOW = 1024

POSITIONS = torch.arange(WINDOW)
VISIBLE = POSITIONS <= POSITIONS[:, None]
# What token t finds quantized, if it is appended before it attends: the full pages, bar the sinks.
PACKED = (POSITIONS < (POSITIONS[:, None] + 1) // PAGE_TOKENS * PAGE_TOKENS) & (
    POSITIONS >= SINK_TOKENS
)


@dataclass
class Tally:
    bits: float = 0
    error: float = 0
    signal: float = 0
    loss: float = 0
    divergence: float = 0


class Attention:
    """Stands in for a model's attention, as if it decoded token by token with a quantized cache."""

    codec: Codec | None = None
    tally = Tally()

    def __call__(
        self, _: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **more: Any
    ) -> tuple[torch.Tensor, None]:
        k, v = k[0], v[0]
        queries = q[0].unflatten(0, (len(k), -1)) * (more.get("scaling") or k.shape[-1] ** -0.5)
        scores = (queries @ k[:, None].mT).masked_fill_(~VISIBLE, -math.inf)
        out = exact = scores.softmax(-1) @ v[:, None]
        if self.codec:
            (keys, values), self.tally.bits = self.codec(k, v)
            weights = torch.where(PACKED, queries @ keys[:, None].mT, scores).softmax(-1)
            out = weights @ v[:, None] + weights.mul_(PACKED) @ (values - v)[:, None]
            self.tally.error += (out - exact).square().sum().item()
            self.tally.signal += exact.square().sum().item()
        return out.flatten(0, 1).transpose(0, 1)[None], None


def evaluate(name: str, text: str, windows: int, codecs: dict[str, Codec]) -> Points:
    attention = Attention()
    transformers.AttentionInterface.register("quantized", attention)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    windows = min(windows, len(tokens) // WINDOW)
    if windows < 1:
        raise SystemExit(f"error: the text has {len(tokens)} tokens, but a window is {WINDOW}")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="quantized", dtype=torch.float32
    )
    tallies = {row: Tally() for row in ["float32", *codecs]}
    for ids in torch.tensor(tokens[: windows * WINDOW]).view(windows, 1, WINDOW):
        for row, tally in tallies.items():
            print(f"{name}: {row}", file=sys.stderr)
            attention.codec, attention.tally = codecs.get(row), tally
            logs = model(ids, use_cache=False).logits[0, :-1].log_softmax(-1)
            if row == "float32":
                exact_logs, exact_odds = logs, logs.exp()
            tally.loss -= logs.gather(1, ids[0, 1:, None]).mean().item() / windows
            tally.divergence += (exact_logs - logs).mul_(exact_odds).sum(1).mean().item() / windows

    exact_share = 1 - PACKED.sum().item() / VISIBLE.sum().item()
    print(
        f"\n{name}, {windows} x {WINDOW} tokens; {exact_share:.1%} of attended tokens are float32\n"
    )
    print("| Codec | Bits a value | Perplexity | KL divergence | Attention error |")
    print("| --- | --- | --- | --- | --- |")
    print(f"| float32 | 32 | {math.exp(tallies.pop('float32').loss):.3f} | 0 | 0 |")
    for row, t in tallies.items():
        figures = f"{math.exp(t.loss):.3f} | {t.divergence:.2e} | {t.error / t.signal:.2e}"
        print(f"| {row} | {t.bits:.2f} | {figures} |", flush=True)
    return {row: (t.bits, t.error / t.signal) for row, t in tallies.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run kv", description=__doc__)
    parser.add_argument("library", help=argparse.SUPPRESS)
    parser.add_argument("--text", type=Path, metavar="FILE", help="the manual, if not given")
    parser.add_argument(
        "--model", action="append", help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens")
    parser.add_argument("--plot", type=Path, default=ROOT / "build/kv.svg", metavar="FILE")
    args = parser.parse_args()
    try:
        files = [args.text] if args.text else sorted(ROOT.glob("docs/*.md"))
        text = "".join(file.read_text("utf-8-sig", "replace") for file in files)
    except OSError as error:
        parser.error(str(error))
    torch.set_grad_enabled(False)
    codecs = all_codecs(ctypes.CDLL(args.library))
    panels = {}
    for name in args.model or MODELS:
        try:
            panels[name] = evaluate(name, text, args.windows, codecs)
        except OSError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    if not panels:
        raise SystemExit("error: no model could be loaded")
    args.plot.write_text(error_chart(panels))
    print(f"\nThe plot is in {args.plot}")


if __name__ == "__main__":
    main()
