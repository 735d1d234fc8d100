"""Trains a Flax convolutional network with Muon: it learns the direction of noisy stripes."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import spanstep

random = np.random.default_rng(0)


def batch(size: int) -> tuple[Any, Any]:
    labels = random.integers(4, size=size)
    angles, phases = labels[:, None, None] * np.pi / 4, random.uniform(0, 7, (size, 1, 1))
    y, x = np.mgrid[:12, :12]
    stripes = np.sin(x * np.cos(angles) + y * np.sin(angles) + phases)
    return (stripes + random.normal(size=stripes.shape))[..., None], labels


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in 8, 16:
            x = nn.relu(nn.Conv(channels, (3, 3), padding="VALID")(x))
        return nn.Dense(4, name="head")(x.mean((1, 2)))


tx = spanstep.jax.optimizer(
    spanstep.Muon(lr=0.05),
    partner=spanstep.AdamW(lr=0.02),
    schedule=spanstep.schedule("linear", total_steps=100),
    max_grad_norm=1.0,
)


def loss(params: Any, x: jax.Array, labels: jax.Array) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(Net().apply(params, x), labels).mean()


@partial(jax.jit, donate_argnums=(0, 1))
def train(params: Any, state: Any, x: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
    updates, state = tx.update(jax.grad(loss)(params, x, labels), state, params)
    return optax.apply_updates(params, updates), state


if __name__ == "__main__":
    params = jax.jit(Net().init)(jax.random.key(0), batch(1)[0])
    print(tx.describe(params))
    state = tx.init(params)
    for _ in range(100):
        params, state = train(params, state, *batch(32))
    x, labels = batch(500)
    accuracy = float((np.argmax(jax.jit(Net().apply)(params, x), 1) == labels).mean())
    print(f"accuracy {accuracy:.1%}")
    raise SystemExit(0 if accuracy > 0.95 else 1)
