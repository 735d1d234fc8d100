import dataclasses
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
import spanstep
from flax import nnx, serialization
from flax.training.train_state import TrainState

random = np.random.default_rng(5)
RULES = [getattr(spanstep, name) for name in spanstep.rules.__all__]
SMALL = {"w": (6, 4), "b": (4,)}


def tree(shapes, *leading, dtype=np.float32):
    return {name: random.normal(size=leading + s).astype(dtype) for name, s in shapes.items()}


def train(tx, params, gradients, state=None):
    """One step for each entry along the gradients' first axis, in one compiled loop."""

    def step(carry, gradient):
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = params, tx.init(params) if state is None else state
    return jax.jit(lambda *given: jax.lax.scan(step, *given)[0])(start, gradients)


def train_in_place(rule, params, gradients, schedule=lambda step: 1, precision=None, **options):
    opt, params = spanstep.Optimizer(**options), jax.tree.map(np.array, params)
    group = opt.add_group(rule, **precision or {})
    for name, weights in params.items():
        opt.add(group, name, weights, fan_out=-1)
    for step in range(len(gradients["w"])):
        for name in params:
            opt.set_grad(name, gradients[name][step, ...])
        opt.step(lr_scale=schedule(step))
    return params, opt


def same(a, b):
    equal = jax.tree.map(lambda x, y: np.asarray(x).tobytes() == np.asarray(y).tobytes(), a, b)
    return jax.tree.all(equal)


def test_adamw_follows_optax_with_a_schedule_a_mask_and_clipping():
    params, gradients = tree(SMALL), tree(SMALL, 100)
    schedule, mask = optax.cosine_decay_schedule(1, 100), {"w": True, "b": False}
    ours = spanstep.jax.optimizer(
        spanstep.AdamW(lr=0.01, weight_decay=0.1),
        schedule=schedule,
        decay_mask=lambda _: mask,
        max_grad_norm=5,
    )
    theirs = optax.chain(
        optax.clip_by_global_norm(5),
        optax.adamw(lambda step: 0.01 * schedule(step), weight_decay=0.1, mask=mask),
    )
    found, expected = (train(tx, params, gradients)[0] for tx in (ours, theirs))
    assert max(abs(found[name] - expected[name]).max() for name in SMALL) < 1e-4


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_has_the_bits_of_the_optimizer_and_skips_a_nan(rule):
    shapes = {"w": (300, 140), "conv": (3, 3, 4, 8)}  # Enough for more than one thread.
    params, gradients = tree(shapes), tree(shapes, 13)
    schedule = spanstep.schedule("cosine", warmup_steps=3, total_steps=20)
    sound = jax.tree.map(lambda g: np.delete(g, 5, 0), gradients)
    gradients["conv"][5, 0, 0, 0, 0] = np.nan
    found, state = train(spanstep.jax.optimizer(rule(), schedule=schedule), params, gradients)
    assert same(found, train_in_place(rule(), params, sound, schedule)[0])
    assert state.steps == 12 and not same(found, params)


def test_a_refused_step_changes_nothing():
    params = tree(SMALL) | tree({"half": (5,)}, dtype=jnp.bfloat16)
    tx = spanstep.jax.optimizer(spanstep.AdamW(weight_decay=0.1))
    _, state = tx.update(params, tx.init(params), params)
    updates, after = tx.update(params | {"b": np.full(4, np.inf)}, state, params)
    assert same(optax.apply_updates(params, updates), params)
    assert same((after.steps, after.tensors), (state.steps, state.tensors))
    assert state.applied and not after.applied


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (jnp.bfloat16, {}),
        (jnp.bfloat16, {"half_weights": "stochastic"}),
        (np.float16, {}),
        (np.float32, {"state_dtype": "bf16"}),
        (np.float64, {}),
    ],
)
def test_every_precision_has_the_bits_of_the_optimizer(dtype, precision):
    params, gradients = tree(SMALL, dtype=dtype), tree(SMALL, 200, dtype=dtype)
    rule = spanstep.AdamW()  # Its steps are below the spacing of bf16.
    with jax.enable_x64(dtype == np.float64):
        found, _ = train(spanstep.jax.optimizer(rule, seed=3, **precision), params, gradients)
    assert same(found, train_in_place(rule, params, gradients, precision=precision, seed=3)[0])
    assert not same(found, params)


@pytest.mark.parametrize("rule", [spanstep.ScheduleFreeAdamW(), spanstep.Sgd(average_decay=0.9)])
def test_averages_are_those_of_the_optimizer(rule):
    params, gradients = tree(SMALL), tree(SMALL, 9)
    tx = spanstep.jax.optimizer(rule)
    assert same(jax.jit(lambda p: tx.average(tx.init(p), p))(params), params)
    found, state = train(tx, params, gradients)
    expected = np.empty(SMALL["w"], np.float32)
    train_in_place(rule, params, gradients)[1].average("w", expected)
    assert same(tx.average(state, found)["w"], expected)


def test_any_pytree_even_of_one_array_many_times():
    one = jnp.ones(3)
    params = [one, (one, None, {"a.b": 1.0, "a": {"b": one}}), jnp.arange(2), jnp.ones((0, 2))]
    params += [one.astype(jnp.bfloat16)] * 2
    tx = spanstep.jax.optimizer(spanstep.Sgd(lr=0.25, momentum=0.5))

    def from_nothing(params):
        params = jax.tree.map(lambda leaf: 2 * leaf, params)
        return tx.update(params, tx.init(params), params)[0]

    sums = [float(leaf.sum()) for leaf in jax.tree.leaves(jax.jit(from_nothing)(params))]
    assert sums == [-1.5, -1.5, -1.5, -0.5, 0, 0, -1.5, -1.5]
    assert (tx.update(one, tx.init(one), one)[0] == -0.25).all() and (one == 1).all()


class Layer(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(64, use_bias=self.use_bias)(x), None


class Mixed(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm()(nn.Embed(50, 64)(tokens))
        x = nn.Conv(64, (3,), use_bias=self.use_bias)(x)
        x = nn.MultiHeadDotProductAttention(4, use_bias=self.use_bias, name="attention")(x)
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        x, _ = layers(self.use_bias, name="layers")(x, None)
        return nn.Dense(50, name="head")(x) + nn.Dense(1, name="gate")(x)


def shapes_of(model):
    return jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 5), int))["params"]


def chosen(tx, params, rule):
    rows = [row.split(f" {rule} ") for row in tx.describe(params).splitlines()]
    return {row[0].split()[0]: row[1].strip().split("  ")[0] for row in rows if len(row) > 1}


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_partner_leaves_the_rule_the_hidden_kernels_along_their_axes(use_bias):
    tx = spanstep.jax.optimizer(spanstep.Muon(), partner=spanstep.AdamW())
    assert chosen(tx, shapes_of(Mixed(use_bias)), "muon") == {
        "Conv_0.kernel": "[64, 192]",
        "layers.Dense_0.kernel": "[2, 64, 64]",
        **{f"attention.{name}.kernel": "[64, 64]" for name in ("query", "key", "value", "out")},
    }


def test_attention_steps_as_its_matrices_would():
    params, gradients = tree({"w": (64, 64)}), tree({"w": (64, 64)}, 3)

    def as_attention(flat):
        shapes = {"query": (64, 4, 16), "out": (4, 16, 64)}
        return {k: {"kernel": flat.reshape(flat.shape[:-2] + s)} for k, s in shapes.items()}

    tx = spanstep.jax.optimizer(spanstep.Muon(), partner=spanstep.AdamW())
    found, _ = train(tx, as_attention(params["w"]), as_attention(gradients["w"]))
    assert same(found, as_attention(train_in_place(spanstep.Muon(), params, gradients)[0]["w"]))


def test_route_overrides():
    routes = {"head.kernel": "rule", "Embed_0.embedding": {"fan_out": 0}}
    routes |= {"Conv_0.kernel": spanstep.Lion(), "layers.Dense_0.kernel": "partner"}
    tx = spanstep.jax.optimizer(
        spanstep.Muon(), partner=spanstep.AdamW(), route=lambda path, leaf: routes.get(path)
    )
    params = shapes_of(Mixed(True))
    muon = chosen(tx, params, "muon")
    assert muon["head.kernel"] == muon["Embed_0.embedding"] == "[50, 64]" and len(muon) == 6
    assert list(chosen(tx, params, "lion")) == ["Conv_0.kernel"]
    routes["Conv_0.kernel"] = {"fan_out": 1}
    with pytest.raises(ValueError, match="Conv_0.kernel.*must be neighbors"):
        tx.init(params)
    del routes["Conv_0.kernel"]
    routes["gate.bias"] = True
    with pytest.raises(ValueError, match='route returned True for "gate.bias"'):
        tx.init(params)


def test_flax_and_orbax_save_the_state(tmp_path):
    params, gradients = tree(SMALL), tree(SMALL, 4)
    tx = spanstep.jax.optimizer(spanstep.ScheduleFreeAdamW())
    params, state = train(tx, params, gradients)
    with orbax.checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "run", state)
        saver.wait_until_finished()
        from_orbax = saver.restore(tmp_path / "run", tx.init(params))
    from_flax = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    for restored in from_orbax, from_flax:
        assert same(train(tx, params, gradients, restored), train(tx, params, gradients, state))


def test_it_composes_with_optax_vmap_and_threads():
    params, gradients = tree(SMALL), tree(SMALL, 4)
    tx = spanstep.jax.optimizer(spanstep.AdamW(lr=0.1))
    expected = train(tx, params, gradients)[0]
    twice = jax.tree.map(lambda g: np.repeat(2 * g, 2, 0), gradients)
    wrapped = optax.MultiSteps(optax.chain(optax.scale(0.5), tx), 2)
    assert same(train(wrapped, params, twice)[0], expected)
    stacked = jax.tree.map(lambda x: np.stack([-x, x]), (params, gradients))
    mapped = jax.vmap(lambda p, g: train(tx, p, g)[0])(*stacked)
    assert same(jax.tree.map(lambda x: x[1], mapped), expected)

    def by_train_state(_):
        run = TrainState.create(apply_fn=None, params=params, tx=tx)
        for step in range(4):
            run = run.apply_gradients(grads={name: g[step] for name, g in gradients.items()})
        return run.params

    with ThreadPoolExecutor(3) as pool:
        assert all(same(found, expected) for found in pool.map(by_train_state, range(6)))


def test_nnx_trains():
    model, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), jnp.eye(4)
    tx = spanstep.jax.optimizer(spanstep.Muon(lr=0.05), partner=spanstep.AdamW())
    opt = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, opt):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).sum())(model)
        opt.update(model, gradients)
        return loss

    losses = [step(model, opt) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    assert list(chosen(tx, nnx.state(model), "muon")) == ["kernel"]


def test_mistakes_get_clear_errors():
    params, rule = tree(SMALL), spanstep.AdamW()
    tx = spanstep.jax.optimizer(rule)
    state = tx.init(params)
    with pytest.raises(ValueError, match="runs on the CPU, but these arrays are on cuda"):
        jax.jit(tx.update).trace(params, state, params).lower(lowering_platforms=("cuda",))
    with pytest.raises(ValueError, match="needs the weights"):
        tx.update(params, state)
    with pytest.raises(ValueError, match='gradient of "w"'):
        tx.update(params | {"w": params["w"].T}, state, params)
    with pytest.raises(ValueError, match='state of "b"'):
        tx.update(params, tx.init(params | {"b": np.ones(3)}), params)
    with pytest.raises(ValueError, match="beta1 is 1"):
        spanstep.jax.optimizer(dataclasses.replace(rule, beta1=1))
    with pytest.raises(ValueError, match='"b": muon needs a matrix'):
        spanstep.jax.optimizer(spanstep.Muon()).init(params)
    with pytest.raises(TypeError, match="weight_decay is traced or a schedule, but only lr"):
        spanstep.jax.optimizer(spanstep.AdamW(weight_decay=optax.constant_schedule(1)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="lr_scale is -1"):
        downhill = spanstep.jax.optimizer(rule, schedule=lambda step: -1.0)
        jax.block_until_ready(downhill.update(params, state, params))


def test_steps_on_the_same_buffers_follow_a_state_that_was_put_back():
    params, gradients = tree(SMALL), tree(SMALL, 8)
    tx = spanstep.jax.optimizer(spanstep.AdamW(lr=0.1))

    def restart_at_five(step, carry):
        weights, state = jax.lax.cond(step == 5, lambda: (params, tx.init(params)), lambda: carry)
        gradient = jax.tree.map(lambda g: jnp.asarray(g)[step], gradients)
        updates, state = tx.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    found = jax.lax.fori_loop(0, 8, restart_at_five, (params, tx.init(params)))
    assert same(found, train(tx, params, jax.tree.map(lambda g: g[5:], gradients)))


def test_a_rate_may_be_an_optax_schedule_for_each_rule():
    params, gradients = tree(SMALL), tree(SMALL, 30)
    rates = {"w": optax.cosine_decay_schedule(3e-2, 30), "b": optax.linear_schedule(0.1, 0, 30)}
    ours = spanstep.jax.optimizer(
        spanstep.AdamW(lr=rates["w"]), partner=spanstep.AdamW(lr=rates["b"])
    )
    theirs = optax.partition(
        {name: optax.adam(rate) for name, rate in rates.items()}, {"w": "w", "b": "b"}
    )
    found, expected = (train(tx, params, gradients)[0] for tx in (ours, theirs))
    assert max(abs(found[name] - expected[name]).max() for name in SMALL) < 1e-4


def test_an_injected_rate_takes_200_values_in_one_compilation():
    params, compiled = tree(SMALL), []
    tx = optax.inject_hyperparams(lambda lr: spanstep.jax.optimizer(spanstep.Sgd(lr=lr)))(lr=1.0)
    state = tx.init(params)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event)
    )
    for step in range(200):
        if step == 2:
            assert compiled
            compiled.clear()
        state.hyperparams["lr"] = jnp.float32(step)
        updates, state = tx.update(params, state, params)
        assert np.array_equal(updates["b"], -step * params["b"])
    assert not compiled
    assert same(jax.jit(tx.update)(params, state, params)[0], updates)


def test_it_takes_extra_arguments_and_maps_over_its_state():
    params = tree(SMALL)
    tx = spanstep.jax.optimizer(spanstep.AdamW())
    plateau = optax.chain(tx, optax.contrib.reduce_on_plateau())
    updates, state = tx.update(params, tx.init(params), params, value=1.0)
    assert same(plateau.update(params, plateau.init(params), params, value=1.0)[0], updates)
    doubled = optax.tree_map_params(tx, lambda x: 2 * x, state)
    assert doubled.steps == 1 and same(
        doubled.tensors, jax.tree.map(lambda x: 2 * x, state.tensors)
    )


def test_bf16_keeps_small_steps_under_apply_if_finite():
    params = {"w": jnp.ones(4, jnp.bfloat16)}
    gradients = {"w": jnp.ones((201, 4), jnp.bfloat16).at[7].set(jnp.nan)}
    tx = optax.apply_if_finite(spanstep.jax.optimizer(spanstep.AdamW()), 3)
    assert (train(tx, params, gradients)[0]["w"] == jnp.bfloat16(0.8)).all()


@pytest.mark.parametrize("rule", [spanstep.AdamW(average_decay=0.5), spanstep.Muon()])
def test_8_bit_state_is_small_stays_close_and_resumes(rule):
    shapes = {"w": (96, 64)}
    params, gradients = tree(shapes), tree(shapes, 6)
    want, _ = train(spanstep.jax.optimizer(rule), params, gradients)
    tx = spanstep.jax.optimizer(rule, state_dtype="i8")
    got, state = train(tx, params, gradients)
    assert np.linalg.norm(got["w"] - want["w"]) < 0.05 * np.linalg.norm(want["w"] - params["w"])
    assert {x.size for x in jax.tree.leaves(state) if x.dtype == np.int8} == {96 * 64}

    half, state = train(tx, params, {"w": gradients["w"][:3]})
    state = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    assert same(train(tx, half, {"w": gradients["w"][3:]}, state)[0], got)
