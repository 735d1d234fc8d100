"""Trains a JAX convolutional network with Muon: it learns the direction of noisy stripes."""

import jax
import jax.numpy as jnp
import numpy as np
import spanstep

Weights = dict[str, jax.Array]
random = np.random.default_rng(0)


def batch(size: int) -> tuple[jax.Array, jax.Array]:
    labels = random.integers(4, size=size)
    angles, phases = labels[:, None, None] * np.pi / 4, random.uniform(0, 7, (size, 1, 1))
    y, x = np.mgrid[:12, :12]
    stripes = np.sin(x * np.cos(angles) + y * np.sin(angles) + phases)
    return jnp.array(stripes + random.normal(size=stripes.shape))[..., None], jnp.array(labels)


def scores(w: Weights, x: jax.Array) -> jax.Array:
    for layer in ("first", "second"):
        x = jax.lax.conv_general_dilated(
            x, w[f"{layer}.kernel"], (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + w[f"{layer}.bias"])
    return x.mean((1, 2)) @ w["head"]


def loss(w: Weights, x: jax.Array, labels: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(scores(w, x))[jnp.arange(len(labels)), labels].mean()


def main() -> None:
    shapes = {
        "first.kernel": (3, 3, 1, 8),
        "first.bias": (8,),
        "second.kernel": (3, 3, 8, 16),
        "second.bias": (16,),
        "head": (16, 4),
    }
    w = {name: jnp.array(random.normal(0, 0.1, shape)) for name, shape in shapes.items()}

    opt = spanstep.Optimizer(max_grad_norm=1.0, threads=1)
    recipe = spanstep.recipes.OfficialMuonWithAuxAdam(lr_muon=0.05, lr_adam=0.02)
    groups = opt.add_recipe(recipe)
    for name, array in w.items():
        opt.declare(groups.partner if name == "head" else groups.matrix, name, array, fan_out=-1)

    gradients = jax.jit(jax.grad(loss))
    rate = spanstep.schedule("linear", total_steps=100)
    for step in range(100):
        changes = opt.updates(w, gradients(w, *batch(32)), lr_scale=rate(step))
        w = {name: w[name] + changes[name] for name in w}

    x, labels = batch(500)
    accuracy = float((scores(w, x).argmax(1) == labels).mean())
    print(f"accuracy {accuracy:.1%}")
    raise SystemExit(0 if accuracy > 0.95 else 1)


if __name__ == "__main__":
    main()
