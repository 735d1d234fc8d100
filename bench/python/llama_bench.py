"""Times llama.cpp with spanstep's KV cache and with its own, and measures memory and quality."""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import llama_cpp
import numpy as np

from charts import line_chart
from llama_host import Context, divergence, load_plugin, open_model, resident_mib
from llama_models import layers_of_8b, smollm2

ROOT = Path(__file__).resolve().parents[2]
BATCH, PAGE, TURN, KL_TOKENS = 512, 128, 16, 2048
F16, Q4, Q8 = llama_cpp.GGML_TYPE_F16, llama_cpp.GGML_TYPE_Q4_0, llama_cpp.GGML_TYPE_Q8_0
OURS, REFERENCE = "spanstep", "f16, no flash"
# The types of the keys and the values, and flash attention, without which values stay f16.
SETTINGS = {
    REFERENCE: (F16, F16, 0),
    "f16, flash (the default)": (F16, F16, 1),
    "q8_0 keys, no flash": (Q8, F16, 0),
    "q8_0, flash": (Q8, Q8, 1),
    "q4_0 keys, no flash": (Q4, F16, 0),
    "q4_0, flash": (Q4, Q4, 1),
    OURS: (F16, F16, 1),
}
# ggml asks whether to pause after a node, and then whether to go on. This says yes, and then no.
SKIP_THE_GRAPH = llama_cpp.ggml_backend_sched_eval_callback(lambda _, is_first, __: is_first)
Times = dict[str, list[float]]  # For each setting, each round's milliseconds a token.


class Race:
    def __init__(self, model: Path, cells: int, threads: int, rounds: int) -> None:
        self.model, self.cells, self.threads, self.rounds = model, cells, threads, rounds
        self.contexts = {name: self.open(name) for name in SETTINGS}
        self.random = np.random.default_rng(0)
        self.our_tokens: list[float] = []

    def open(self, name: str, **more: object) -> Context:
        options = dict(zip(("type_k", "type_v", "flash_attn_type"), SETTINGS[name], strict=True))
        options |= {"n_ctx": self.cells, "n_threads": self.threads, "n_threads_batch": self.threads}
        return Context(self.model, name == OURS, swa_full=True, **options, **more)

    def timed(self, context: Context, count: int) -> float:
        tokens = self.random.integers(context.vocabulary_size, size=count).tolist()
        start = time.perf_counter()
        context.decode(tokens, all_logits=False)
        return (time.perf_counter() - start) * 1000 / count

    def fill(self, name: str, length: int) -> None:
        """llama.cpp's own cache gets zeros, which saves minutes and does not slow it."""
        context = self.contexts[name]
        filler = context if name == OURS else self.open(name, cb_eval=SKIP_THE_GRAPH)
        filler.remove(length)
        while filler.length() < length:
            self.timed(filler, min(BATCH, length - filler.length()))
        if filler is not context:
            context.restore(filler.save()) if length > 0 else context.remove(0)
            filler.close()

    def repeat(self, depth: int, one_round: Callable[[list[str]], dict[str, float]]) -> Times:
        """A setting that takes 1.4 times as long as llama.cpp's best runs only once."""
        times: Times = {name: [] for name in SETTINGS}
        names = list(SETTINGS)
        for _ in range(self.rounds):
            for name in names:
                self.contexts[name].remove(depth)
            for name, taken in one_round(names).items():
                times[name].append(taken)
            best = min(times[name][0] for name in names if name != OURS)
            names = [name for name in names if name == OURS or times[name][0] < 1.4 * best]
        return times

    def prefill(self, names: list[str]) -> dict[str, float]:
        return {name: self.timed(self.contexts[name], BATCH) for name in names}

    def decode(self, names: list[str]) -> dict[str, float]:
        """A page of tokens, so that every layer closes one."""
        tokens: Times = {name: [] for name in names}
        for _ in range(PAGE // TURN):
            for name in names:
                tokens[name] += [self.timed(self.contexts[name], 1) for _ in range(TURN)]
        self.our_tokens += tokens[OURS]
        return {name: sum(taken) / PAGE for name, taken in tokens.items()}

    def at(self, depth: int, with_prefill: bool) -> dict[str, Times]:
        for name in SETTINGS:
            self.fill(name, depth - BATCH if with_prefill else depth)
        self.our_tokens.clear()
        prefill = {"Prefill": self.repeat(depth - BATCH, self.prefill)} if with_prefill else {}
        return {"Decoding": self.repeat(depth, self.decode), **prefill}

    def closing_over_median(self) -> float:
        """The plugin's layers close their pages in turn, from the next page's 32nd token on."""
        layers = llama_cpp.llama_model_n_layer(open_model(self.model, True))
        pages = np.reshape(self.our_tokens, (-1, PAGE))
        return float(np.median(pages[:, 31 : 31 + min(layers, 32)]) / np.median(pages))

    def memory(self, name: str, depth: int) -> tuple[float, float]:
        """MiB of the cache, and of the whole context. It closes the context."""
        context = self.contexts[name]
        context.remove(depth)
        whole = resident_mib()
        if name == OURS:  # A save would keep its pages.
            context.clear()
            cache = whole - resident_mib()
        else:
            cache = len(context.save()) / 2**20
        context.close()
        return cache, whole - resident_mib()

    def logits(self, name: str, text: str) -> np.ndarray:
        with closing(self.open(name)) as context:
            tokens = context.tokenize(text)[: min(KL_TOKENS, self.cells)]
            return context.decode(tokens)


def lead(times: Times) -> float:
    """The median over rounds of the best stock setting's time over ours."""
    best = min((name for name in times if name != OURS), key=lambda name: median(times[name]))
    return median(theirs / ours for theirs, ours in zip(times[best], times[OURS], strict=False))


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdigit() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} on")
        return int(text)

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/run llama", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, metavar="FILE.gguf", help="SmolLM2-135M, if not given")
    add(
        "--weights",
        type=str.upper,
        choices=["Q8_0", "Q4_0", "F16"],
        default="Q8_0",
        help="its type",
    )
    add("--layers-of-8b", action="store_true", help="decode on two layers of Llama 3 8B's shape")
    add("--depths", type=whole_number(BATCH), nargs="+", default=[512, 2048, 8192])
    add("--threads", type=whole_number(1), default=2)
    add("--rounds", type=whole_number(1), default=3)
    add("--text", type=Path, nargs="+", metavar="FILE", help="for KL; the manual, if not given")
    add("--plot", type=Path, default=ROOT / "build" / "llama.svg", metavar="FILE.svg")
    arguments = parser.parse_args()
    if arguments.model and arguments.layers_of_8b:
        parser.error("give --model or --layers-of-8b, not both")
    if any(depth % PAGE for depth in arguments.depths):
        parser.error(f"each of --depths must be a multiple of {PAGE}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    files = arguments.text or sorted(ROOT.glob("docs/*.md"))
    text = "".join(file.read_text("utf-8-sig", "replace") for file in files)
    if not text.strip():
        raise RuntimeError("the text is empty")
    load_plugin()
    model = (
        layers_of_8b() if arguments.layers_of_8b else arguments.model or smollm2(arguments.weights)
    )
    depths = sorted(set(arguments.depths))
    race = Race(model, depths[-1] + PAGE, arguments.threads, arguments.rounds)
    results = {}
    for depth in depths:
        results[depth] = race.at(depth, with_prefill=not arguments.layers_of_8b)
        for phase, times in results[depth].items():
            print(f"{phase} at {depth:,} tokens: {lead(times):.2f} times as fast", file=sys.stderr)
    memory = {name: race.memory(name, depths[-1]) for name in SETTINGS}
    reference = None if arguments.layers_of_8b else race.logits(REFERENCE, text)

    phases = " / ".join(results[depths[0]]).lower()
    print(f"{model.name} on {arguments.threads} threads: ms a token, {phases}\n")
    heads = [f"At {depth:,}" for depth in depths] + ["Cache, MiB", "Context, MiB"]
    if reference is not None:
        heads.append("KL from f16")
    print("| | " + " | ".join(heads) + " |\n" + "| --- " * (len(heads) + 1) + "|")
    for name in SETTINGS:
        cells = [" / ".join(f"{median(t[name]):.3g}" for t in r.values()) for r in results.values()]
        cells += [f"{size:.1f}" for size in memory[name]]
        if reference is not None:
            cells.append(f"{divergence(reference, race.logits(name, text)):.1e}")
        print(f"| {name} | " + " | ".join(cells) + " |")
    leads = (" / ".join(f"{lead(times):.2f}" for times in r.values()) for r in results.values())
    print("| The best stock time over spanstep's | " + " | ".join(leads) + " |")
    slow = race.closing_over_median()
    print(f"\nAt the last depth, a token that closes a page takes {slow:.2f} times the median.")

    panels = {
        f"{phase}, ms a token": {
            name: {depth: median(results[depth][phase][name]) for depth in depths}
            for name in SETTINGS
        }
        for phase in results[depths[0]]
    }
    arguments.plot.write_text(line_chart(panels, "tokens in the cache", OURS))
    print(f"The plot is {arguments.plot}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
