"""Runs the attention of real language models through the KV cache, and through its rivals."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers

from charts import error_chart
from kv_codecs import BATCH_TOKENS, Codec, Layer, all_codecs
from kv_memory import (
    LENGTHS,
    SIMPLE_FORMATS,
    allocated_bits,
    errors_at_equal_memory,
    relative_error,
)

ROOT = Path(__file__).resolve().parents[2]
MODELS = [
    "HuggingFaceTB/SmolLM2-135M",
    "openai-community/gpt2",
    "EleutherAI/gpt-neo-125m",
    "EleutherAI/pythia-160m",
    "EleutherAI/pythia-1.4b",
]
QUALITY_TOKENS = 1024


class Model:
    """A model whose attention is computed by a function that each run chooses."""

    attention: Callable[[Layer], torch.Tensor]

    def __init__(self, name: str) -> None:
        load = partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
        self.net: Any
        if transformers.AutoConfig.from_pretrained(name).model_type == "gpt_neo":
            # This family predates the interface.
            self.net = load(attn_implementation="eager")
            for block in self.net.transformer.h:
                block.attn.attention._attn = partial(self._attend_neo, block.attn.attention)
        else:
            transformers.AttentionInterface.register("quantized", self._attend)
            self.net = load(attn_implementation="quantized")

    def _attend(
        self, _module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **more: Any
    ) -> tuple[torch.Tensor, None]:
        if more.get("softcap"):
            raise SystemExit("error: the model caps its scores, which this benchmark does not")
        scale = more.get("scaling") or k.shape[-1] ** -0.5
        layer = Layer(q[0] * scale, k[0], v[0], more.get("sliding_window") or 0)
        return self.attention(layer).transpose(0, 1).contiguous()[None], None

    def _attend_neo(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
    ) -> tuple[torch.Tensor, None]:
        window = module.config.window_size if module.attention_type == "local" else 0
        return self.attention(Layer(q[0], k[0], v[0], window))[None], None

    def run(self, ids: torch.Tensor, attention: Callable[[Layer], torch.Tensor]) -> torch.Tensor:
        """Gives the last layer's outputs for the tokens on which quality is measured."""
        self.attention = attention
        states: torch.Tensor = self.net.base_model(ids[None], use_cache=False).last_hidden_state
        return states[0, :QUALITY_TOKENS]

    def log_odds(self, states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.net.get_output_embeddings()(states)
        return logits.log_softmax(-1)


class Report:
    """One model's figures. The errors have an entry for each layer, so that all count alike."""

    def __init__(self) -> None:
        self.bits: dict[str, float] = {}
        self.errors: dict[str, list[float]] = defaultdict(list)
        self.divergences: dict[str, float] = {}
        self.equal_memory: dict[tuple[str, int], list[list[float]]] = defaultdict(list)

    def measure(self, layer: Layer) -> torch.Tensor:
        """Gives the exact attention, so every codec meets the float32 model's own inputs."""
        exact = layer.exact()
        for name, codec in all_codecs().items():
            out, self.bits[name] = codec(layer.start(QUALITY_TOKENS))
            self.errors[name].append(relative_error(out, exact[:, :QUALITY_TOKENS]))
        for name, length, *figures in errors_at_equal_memory(layer):
            self.equal_memory[name, length].append(figures)
        print(".", end="", file=sys.stderr, flush=True)
        return exact

    def equal_memory_cell(self, name: str, length: int) -> str:
        if (name, length) not in self.equal_memory:
            return ""
        bits, ours, theirs = map(mean, zip(*self.equal_memory[name, length], strict=True))
        return f"{ours / theirs:.3g} at {bits:g} bits"


def outputs_of(codec: Codec, layer: Layer) -> torch.Tensor:
    return codec(layer)[0]


def evaluate(name: str, text: str, most_tokens: int, with_divergence: bool) -> Report:
    model, report = Model(name), Report()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    context = getattr(model.net.config, "max_position_embeddings", most_tokens)
    ids = torch.tensor(tokens[: min(most_tokens, context)])
    if len(ids) < BATCH_TOKENS:
        raise SystemExit(f"error: {name} gets {len(ids)} tokens, but {BATCH_TOKENS} are needed")
    print(f"\n{name} reads {len(ids)} tokens ", end="", file=sys.stderr)
    states = model.run(ids, report.measure)
    if with_divergence:
        exact = model.log_odds(states)
        for row, codec in all_codecs().items():
            got = model.log_odds(model.run(ids[:QUALITY_TOKENS], partial(outputs_of, codec)))
            report.divergences[row] = float((exact.exp() * (exact - got)).sum(1).mean())
    return report


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")


def print_quality(reports: dict[str, Report]) -> None:
    first_name, first = next(iter(reports.items()))
    with_kl = {name: r for name, r in reports.items() if r.divergences}
    header = ["Codec", f"Bits on {first_name}", *reports, *(f"KL on {name}" for name in with_kl)]
    rows = [
        [codec, f"{bits:.2f}"]
        + [f"{mean(r.errors[codec]):.2e}" for r in reports.values()]
        + [f"{r.divergences[codec]:.2e}" for r in with_kl.values()]
        for codec, bits in first.bits.items()
    ]
    print_table("Attention error, and KL divergence", header, rows)


def print_memory(reports: dict[str, Report]) -> None:
    rows = [
        [f"Heads of {dim}, {dtype} open page"]
        + [f"{allocated_bits(32, 8, dim, length, (4, 4), dtype):.2f}" for length in LENGTHS]
        for dim in (64, 128)
        for dtype in ("f32", "f16")
    ]
    rows += [
        [f"{model}, over {name}", *(report.equal_memory_cell(name, length) for length in LENGTHS)]
        for name in SIMPLE_FORMATS
        for model, report in reports.items()
    ]
    title = "Allocated bits a value at 4 bits; the cache's error over a format's, at equal memory"
    print_table(title, ["Tokens", *(f"{length:,}" for length in LENGTHS)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run kv", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, nargs="+", metavar="FILE", help="the manual, if not given")
    add("--model", action="append", help="a name on the Hugging Face hub, or a folder")
    add("--tokens", type=int, default=LENGTHS[-1], help="the most that a model reads")
    add(
        "--kl", type=int, default=1, metavar="N", help="the first N models run again for each codec"
    )
    add("--plot", type=Path, default=ROOT / "build/kv.svg", metavar="FILE")
    args = parser.parse_args()
    if args.tokens < BATCH_TOKENS:
        parser.error(f"--tokens is {args.tokens}, but must be at least {BATCH_TOKENS}")
    try:
        files = args.text or sorted(ROOT.glob("docs/*.md"))
        text = "".join(file.read_text("utf-8-sig", "replace") for file in files)
    except OSError as error:
        parser.error(str(error))
    torch.set_grad_enabled(False)
    reports = {}
    for index, name in enumerate(args.model or MODELS):
        try:
            reports[name] = evaluate(name, text, args.tokens, index < args.kl)
        except OSError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    if not reports:
        raise SystemExit("error: no model could be loaded")
    print_quality(reports)
    print_memory(reports)
    panels = {
        name: {codec: (r.bits[codec], mean(errors)) for codec, errors in r.errors.items()}
        for name, r in reports.items()
    }
    args.plot.write_text(error_chart(panels))
    print(f"\nThe plot is in {args.plot}")


if __name__ == "__main__":
    main()
