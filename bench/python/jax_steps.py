"""Whole training steps of a Flax transformer under jit, with spanstep and with optax, in turns."""

import argparse
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import spanstep

from timing import Action, race

VOCABULARY, SEQUENCES, LENGTH = 256, 4, 64
SIZES = {"1m": (128, 5), "10m": (384, 6)}  # The width and the layers.


class Transformer(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width)(tokens)
        x += nn.Embed(LENGTH, self.width)(jax.numpy.arange(LENGTH))
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.width // 64)(nn.LayerNorm()(x), mask=mask)
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(VOCABULARY, name="head")(nn.LayerNorm()(x))


def muon_axes(path: tuple[Any, ...], leaf: jax.Array) -> Any:
    """Gives optax the matrices that spanstep chooses by itself."""
    module, name = path[-2].key, path[-1].key
    if name != "kernel" or module == "head":
        return None
    first_output = 2 if module == "out" else 1
    axes = tuple(range(leaf.ndim))
    return optax.contrib.MuonDimensionNumbers(axes[:first_output], axes[first_output:])


def muon() -> tuple[Any, Any]:
    rule = spanstep.Muon(lr=0.01, weight_decay=0.1)
    return spanstep.jax.optimizer(rule, partner=spanstep.AdamW(lr=1e-3)), optax.contrib.muon(
        0.01,
        weight_decay=0.1,
        adam_learning_rate=1e-3,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(muon_axes, tree),
    )


PAIRS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "adamw": lambda: (
        spanstep.jax.optimizer(spanstep.AdamW(lr=1e-3, weight_decay=0.1)),
        optax.adamw(1e-3, weight_decay=0.1),
    ),
    "muon": muon,
}


def trainer(model: Transformer, start: Any, tx: Any, donates: bool) -> Action:
    def loss(params: Any, tokens: jax.Array) -> Any:
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1) if donates else ())
    run = jax.jit(lambda params: (params, tx.init(params)))(jax.tree.map(np.array, start))
    random = np.random.default_rng(0)

    def action() -> None:
        nonlocal run
        tokens = random.integers(VOCABULARY, size=(SEQUENCES, LENGTH + 1), dtype=np.int32)
        run = jax.block_until_ready(compiled(*run, tokens))

    return action


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run jax", description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=21, help="pairs of turns (default: 21)")
    parser.add_argument("--keep", action="store_true", help="do not donate weights and state")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"jax {jax.__version__}, optax {optax.__version__}, {SEQUENCES * LENGTH} tokens a step")
    print(f"{'rule':16}{'weights':>12}{'spanstep':>12}{'optax':>12}{'speed':>8}")
    for size in flags.sizes:
        model = Transformer(*SIZES[size])
        start = jax.jit(model.init)(jax.random.key(0), np.zeros((1, LENGTH), np.int32))
        count = sum(leaf.size for leaf in jax.tree.leaves(start))
        for name in flags.rules:
            actions = (trainer(model, start, tx, not flags.keep) for tx in PAIRS[name]())
            ours, theirs, ratio = race(next(actions), next(actions), flags.rounds)
            times = f"{1e3 * ours:9.1f} ms{1e3 * theirs:9.1f} ms"
            print(f"{name:16}{count:12,}{times}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    main()
