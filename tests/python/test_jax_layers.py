"""The axes and the rule that each library's layers get, with no option given."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import spanstep
from flax import nnx

KEY = jax.random.key(0)
TX = spanstep.jax.optimizer(spanstep.Muon(), partner=spanstep.AdamW())
LIFT = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


def under_muon(params, tx=TX):
    rows = [row.split(" muon ") for row in tx.describe(params).splitlines()]
    return {row[0].split()[0]: row[1].strip().split("  ")[0] for row in rows if len(row) > 1}


class Compact(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


class Step(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x, _):
        return self.body(x), None


def linen(body, x=None):
    x = jnp.zeros((12, 5, 64)) if x is None else x
    return jax.eval_shape(Compact(body).init, KEY, x)["params"]


def scanned(body, length=12):
    return lambda x: nn.scan(Step, length=length, **LIFT)(body, name="layers")(x, None)[0]


def shaped(shapes):
    return {
        path: {"kernel": jax.ShapeDtypeStruct(shape, "float32")} for path, shape in shapes.items()
    }


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("name", ["up_proj", "q_proj", None])
def test_twelve_lifted_layers_are_twelve_matrices(name, use_bias):
    options = {"use_bias": use_bias, "name": name}
    for body in (
        scanned(lambda x: nn.Dense(64, **options)(x)),
        lambda x: nn.vmap(nn.Dense, **LIFT)(64, **options)(x),
    ):
        assert list(under_muon(linen(body)).values()) == ["[12, 64, 64]"]


def test_flax_names_its_lifted_layers_itself():
    found = under_muon(shaped({"ScanDense_0": (12, 64, 32), "VmapScanDense_0": (2, 3, 64, 32)}))
    assert list(found.values()) == ["[12, 32, 64]", "[6, 32, 64]"]


@pytest.mark.parametrize("lift", [lambda body: body, scanned])
def test_heads_without_a_bias_are_one_matrix(lift):
    def attention(x):
        query, key = (
            nn.DenseGeneral((heads, 24), use_bias=False, name=name)(x)
            for heads, name in ((4, "q_proj"), (2, "k_proj"))
        )
        return nn.DenseGeneral(64, (-2, -1), use_bias=False, name="o_proj")(
            query + key.repeat(2, -2)
        )

    stack = "12, " if lift is scanned else ""
    assert list(under_muon(linen(lift(attention))).values()) == [
        f"[{stack}{sides}]" for sides in ("48, 64", "64, 96", "96, 64")
    ]
    alone = linen(
        lift(lambda x: nn.DenseGeneral((4, 16), use_bias=False, name="q_proj")(x).reshape(x.shape))
    )
    assert list(under_muon(alone).values()) == [f"[{stack}64, 64]"]


def test_a_norm_shows_that_its_neighbors_are_stacked_or_not():
    def block(x):
        x = nn.Conv(64, (3, 1), use_bias=False, name="conv_a")(nn.RMSNorm()(x))
        return nn.Dense(64, use_bias=False, name="mix")(x)

    x = jnp.zeros((1, 5, 5, 64))
    assert list(under_muon(linen(scanned(block), x)).values()) == ["[12, 64, 192]", "[12, 64, 64]"]
    assert list(under_muon({"params": linen(block, x)}).values()) == ["[64, 192]", "[64, 64]"]


@pytest.mark.parametrize(
    "shapes", [{"mix": (12, 64, 64)}, {"q_proj": (64, 4, 24)}, {"conv": (12, 3, 3, 8, 8)}]
)
def test_an_ambiguous_leaf_is_named_with_the_route_to_write(shapes):
    (name,), params = shapes, shaped(shapes)
    with pytest.raises(
        ValueError,
        match=f'route=lambda path, leaf: AXES if path == "{name}.kernel".*stack.: \\[0\\]',
    ):
        TX.init(params)
    routed = spanstep.jax.optimizer(
        spanstep.Muon(), route=lambda *_: {"fan_out": [-1], "stack": [0]}
    )
    assert under_muon(params, routed)[f"{name}.kernel"].startswith(f"[{shapes[name][0]}, ")
    assert spanstep.jax.optimizer(spanstep.AdamW()).init(params).tensors


@pytest.mark.parametrize("name", ["output", None])
@pytest.mark.parametrize("hidden", [32, 50])
def test_a_layer_as_wide_as_the_vocabulary_is_the_head_unless_another_reads_it(name, hidden):
    def model(tokens):
        x = nn.Dense(hidden)(nn.Embed(50, 16)(tokens))
        x = nn.Dense(16)(x)
        return nn.Dense(50, name=name)(x)

    assert list(under_muon(linen(model, jnp.zeros((1, 5), int)))) == [
        "Dense_0.kernel",
        "Dense_1.kernel",
    ]


@pytest.mark.parametrize("use_bias", [False, True])
def test_nnx_layers_under_vmap(use_bias):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.RMSNorm(16, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(
                2, 16, use_bias=use_bias, rngs=rngs, decode=False
            )
            self.widen = nnx.Linear(16, 48, use_bias=use_bias, rngs=rngs)

    blocks = nnx.eval_shape(
        lambda: nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(KEY, 3))
    )
    for params in nnx.state(blocks, nnx.Param), {"blocks": nnx.state(blocks, nnx.Param)}:
        assert list(under_muon(params).values()) == 4 * ["[3, 16, 16]"] + ["[3, 48, 16]"]


def test_haiku():
    def model(tokens):
        x = hk.Conv1D(8, 3)(hk.Embed(50, 16)(tokens))
        x = hk.layer_stack(3)(lambda x: hk.Linear(8, with_bias=False)(x))(x)
        return hk.Linear(50)(hk.Linear(24)(x))

    params = jax.eval_shape(hk.transform(model).init, KEY, jnp.zeros((1, 5), int))
    assert list(under_muon(params).values()) == ["[3, 8, 8]", "[8, 48]", "[24, 8]"]


def test_a_tree_with_no_known_layer_gives_the_rule_its_matrices():
    pairs = [(np.zeros((4, 8)), np.zeros(8)), (np.zeros((3, 8)), np.zeros(3))]
    assert under_muon(pairs) == {"0.0": "[8, 4]", "1.0": "[3, 8]"}
    assert under_muon({"W1": pairs[0][0], "b1": pairs[0][1], "embedding": pairs[1][0]}) == {
        "W1": "[8, 4]"
    }
    with pytest.raises(ValueError, match='"mix" has the shape'):
        TX.init({"mix": pairs[0][0]})


def test_equinox_has_its_outputs_first_and_a_mask_that_can_be_called():
    class Model(eqx.Module):
        table: eqx.nn.Embedding
        conv: eqx.nn.Conv1d
        stack: eqx.nn.Linear
        wide: eqx.nn.Linear

        def __call__(self, x):
            return x

    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 6, False, key=key))(
        jax.random.split(KEY, 3)
    )
    model = Model(
        eqx.nn.Embedding(9, 4, key=KEY),
        eqx.nn.Conv1d(4, 5, 3, key=KEY),
        stack,
        eqx.nn.Linear(4, 32, False, key=KEY),
    )
    expected = {"conv.weight": "[5, 12]", "stack.weight": "[3, 6, 4]", "wide.weight": "[32, 4]"}
    assert under_muon(model) == expected
    mask = jax.tree.map(lambda leaf: leaf.ndim == 2, model)
    tx = spanstep.jax.optimizer(
        spanstep.Muon(),
        partner=spanstep.AdamW(),
        decay_mask=mask,
        route=lambda path, _: "rule" if path in expected else None,
    )
    assert under_muon(model, tx) == expected
    assert np.allclose(
        tx.update(model, tx.init(model), model)[0].wide.weight,
        first_step(spanstep.Muon(), model.wide.weight, model.wide.weight),
        atol=1e-7,
    )


def first_step(rule, weights, gradient):
    """For [out, in] matrices, or a stack of them."""
    moved, opt = np.array(weights, order="C"), spanstep.Optimizer()
    axes = {"stack": 0, "fan_out": 1} if moved.ndim == 3 else {}
    opt.add(opt.add_group(rule), "w", moved, np.array(gradient, order="C"), **axes)
    opt.step()
    return moved - weights


@pytest.mark.parametrize("use_bias", [False, True])
def test_a_scanned_transformer_steps_as_its_matrices_would(use_bias):
    def block(x):
        x += nn.MultiHeadDotProductAttention(2, use_bias=use_bias, name="attention")(
            nn.RMSNorm()(x)
        )
        hidden = nn.gelu(nn.Dense(48, use_bias=use_bias, name="up_proj")(x))
        return x + nn.Dense(16, use_bias=use_bias, name="down_proj")(hidden)

    model = Compact(lambda x: nn.Dense(50, name="output")(scanned(block, 3)(nn.Embed(50, 16)(x))))
    tokens = jnp.arange(40).reshape(2, 20)
    params = jax.jit(model.init)(KEY, tokens)
    gradients = jax.jit(jax.grad(lambda p: (model.apply(p, tokens) ** 2).mean()))(params)
    updates = TX.update(gradients, TX.init(params), params)[0]
    hidden = 0
    for (path, update), *own in zip(
        jax.tree.leaves_with_path(updates), *map(jax.tree.leaves, (params, gradients)), strict=True
    ):
        if path[1].key == "layers" and path[-1].key == "kernel":
            inputs = 48 if path[-2].key == "down_proj" else 16
            update, *own = (np.reshape(x, (3, inputs, -1)).swapaxes(1, 2) for x in (update, *own))
            expected, hidden = first_step(spanstep.Muon(), *own), hidden + 1
        else:
            expected = first_step(spanstep.AdamW(), *(np.ravel(x) for x in own)).reshape(
                update.shape
            )
        assert np.allclose(update, expected, atol=2e-7), path
    assert hidden == 6


def test_adafactor_goes_on_along_the_axes_of_its_stored_state():
    params = {"up_proj": {"kernel": np.ones((3, 4, 5), np.float32)}}
    as_one = spanstep.jax.optimizer(spanstep.Adafactor(), route=lambda *_: {"fan_out": -1})
    tx, stored = spanstep.jax.optimizer(spanstep.Adafactor()), as_one.init(params)
    assert jax.tree.map(jnp.shape, stored) != jax.tree.map(jnp.shape, tx.init(params))
    assert jax.tree.all(
        jax.tree.map(
            np.array_equal, *(each.update(params, stored, params) for each in (tx, as_one))
        )
    )
