import ctypes
import dataclasses
import gc
import pickle
import re
import runpy
import threading
import weakref
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import spanstep

random = np.random.default_rng(1)
RULES = [getattr(spanstep, name) for name in spanstep.rules.__all__]


def gaussian(*shape, dtype=np.float32):
    return np.asarray(random.normal(size=shape), dtype)


def single(rule, weights, gradient=None, **options):
    opt = spanstep.Optimizer(**options)
    opt.add(opt.add_group(rule), "w", weights, gradient)
    return opt


class View(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 3),
        ("strides", ctypes.c_int64 * 3),
    ]


def steps_in_c(rule, weights, gradient, count):
    """The extension module exports the C interface."""
    c, handle, zero = ctypes.CDLL(spanstep._core.__file__), ctypes.c_void_p(), ctypes.c_int64()
    views = [
        ctypes.byref(View(a.ctypes.data, 0, 2, a.shape, (a.shape[1], 1)))
        for a in (weights, gradient)
    ]
    assert c.spanstep_optimizer_create(None, ctypes.byref(handle)) == 0
    assert c.spanstep_optimizer_add_group(handle, f'{{"rule": "{rule}"}}'.encode(), None) == 0
    assert c.spanstep_optimizer_add_param(handle, zero, b"w", views[0], None) == 0
    assert c.spanstep_optimizer_set_grad(handle, zero, views[1]) == 0
    for _ in range(count):
        assert c.spanstep_optimizer_step(handle, None, None) == 0
    c.spanstep_optimizer_destroy(handle)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_has_the_bits_of_the_c_interface(rule):
    start, gradient = gaussian(130, 70), gaussian(130, 70)
    ours, theirs = start.copy(), start.copy()
    opt = single(rule(), ours, gradient)
    for _ in range(3):
        assert opt.step().stepped == 1
    steps_in_c(rule.name, theirs, gradient, 3)
    assert np.array_equal(ours, theirs) and not np.array_equal(ours, start)


def test_rules_are_documented_values_with_stubs():
    assert {spanstep.AdamW, spanstep.ScheduleFreeAdamW} < set(RULES)
    muon = spanstep.Muon(lr=np.float32(0.5), coefficients=np.array([[1.5, -0.5, 0]]))
    assert single(muon, gaussian(2, 2)).describe()["groups"][0]["lr"] == 0.5
    assert pickle.loads(pickle.dumps(spanstep.Lion(lr=2))) == dataclasses.replace(
        spanstep.Lion(), lr=2
    )
    assert "beta2: float = 0.999" in spanstep.AdamW.__doc__
    stubs = Path(spanstep.__file__).with_name("rules.pyi").read_text()
    assert 'eps_mode: Literal["corrected", "raw"]' in stubs
    with pytest.raises(TypeError, match="learning_rate"):
        spanstep.AdamW(learning_rate=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (4, 3, 2, 2)])
def test_any_type_and_rank_steps_in_place(dtype, shape):
    weights = np.ones(shape, dtype)
    single(spanstep.Sgd(lr=0.25), weights, np.ones(shape, dtype)).step()
    assert np.array_equal(weights, np.full(shape, 0.75, dtype))


def test_strided_arrays_are_not_copied():
    whole = np.zeros((6, 8), np.float32)
    single(spanstep.Sgd(lr=1), whole[::-2, 1::3].T, jnp.ones((3, 3))).step()
    assert whole.sum() == -9 == whole[1::2, 1::3].sum()


def test_bound_arrays_live_as_long_as_they_are_bound():
    weights, gradient = gaussian(9), gaussian(9)
    opt = single(spanstep.AdamW(), weights, gradient)
    watched = weakref.ref(weights), weakref.ref(gradient)
    del weights, gradient
    gc.collect()
    assert all(ref() is not None for ref in watched)
    opt.set_grad("w", None)
    assert watched[1]() is None
    del opt
    assert watched[0]() is None


def test_bad_input_raises_and_changes_nothing(tmp_path):
    opt = spanstep.Optimizer()
    group = opt.add_group(spanstep.AdamW())
    frozen = gaussian(3)
    frozen.flags.writeable = False
    for weights in (
        frozen,
        jnp.ones(3),
        jnp.ones(3, jnp.bfloat16),
        np.broadcast_to(np.float32(1), 3),
    ):
        with pytest.raises(ValueError, match='"w": it is read-only'):
            opt.add(group, "w", weights)
    for weights in [1.0], None, np.arange(3), gaussian(3, dtype=">f4"):
        with pytest.raises(TypeError):
            opt.add(group, "w", weights)
    with pytest.raises(ValueError, match=r"shape is \[4\]"):
        opt.add(group, "w", gaussian(3), gaussian(4))
    with pytest.raises(ValueError, match="NUL"):
        opt.add(group, "a\0b", gaussian(3))
    with pytest.raises(ValueError, match="beta1 is 1"):
        opt.add_group(spanstep.AdamW(beta1=1))
    with pytest.raises(KeyError, match="no parameter"):
        opt.set_grad("w", gaussian(3))
    with pytest.raises(OSError, match="No such file"):
        opt.load(tmp_path / "n\udcffne")
    assert opt.describe()["params"] == []
    opt.add(group, "w", gaussian(3), frozen)
    with pytest.raises(ValueError, match="read-only"):
        opt.zero_grad()
    opt.set_grad("w", np.full(3, np.nan))
    assert opt.step()[::2] == (False, "w")


def test_updates_are_those_of_steps_in_place():
    weights, gradient = gaussian(3, 3, 4, 8), gaussian(3, 3, 4, 8)
    immutable = {"w": jnp.array(weights)}
    opt, functional = spanstep.Optimizer(), spanstep.Optimizer()
    rule = spanstep.Muon(average_decay=0.5)
    opt.add(opt.add_group(rule), "w", weights, gradient, fan_out=-1)
    functional.declare(functional.add_group(rule), "w", immutable["w"], fan_out=-1)
    for _ in range(200):
        opt.step()
        immutable = {"w": immutable["w"] + functional.updates(immutable, {"w": gradient})["w"]}
    assert np.array_equal(weights, immutable["w"])
    averages = np.empty((2, *weights.shape), np.float32)
    opt.average("w", averages[0])
    functional.average("w", averages[1], weights=immutable["w"])
    assert np.array_equal(*averages)
    assert not functional.updates(immutable, {"w": gradient * np.inf})["w"].any()
    assert not functional.last_report.applied
    with pytest.raises(ValueError, match="declare"):
        opt.updates({"w": weights}, {"w": gradient})


def test_immutable_arrays_may_share_memory_and_be_saved(tmp_path):
    ones = jnp.ones(8)
    weights = {"a": ones, "b": ones, "c": np.broadcast_to(np.float32(1), 8)}
    opt = spanstep.Optimizer()
    group = opt.add_group(spanstep.Sgd(lr=0.5))
    for name, array in weights.items():
        opt.declare(group, name, array)
    changes = opt.updates(weights, weights)
    assert all((change == -0.5).all() for change in changes.values())
    opt.save(tmp_path / "run", weights=weights)
    again, loaded = spanstep.Optimizer(), np.zeros(8, np.float32)
    again.add(again.add_group(spanstep.Sgd()), "b", loaded)
    again.load(tmp_path / "run", weights=True, partial=True)
    assert (loaded == 1).all()


def test_sparse_rows_and_a_whole_run(tmp_path):
    table = np.zeros((5, 2), np.float32)
    opt = single(spanstep.Sgd(lr=1), table)
    opt.set_grad_rows("w", np.array([3, 3], np.int32), np.ones((2, 2)))
    opt.step()
    with pytest.raises(ValueError, match="rows has the shape"):
        opt.set_grad_rows("w", [1], np.ones((2, 2)))
    opt.save(tmp_path / "é", weights=True, metadata={"epoch": "3"})
    again = np.ones_like(table)
    assert single(spanstep.Sgd(), again).load(tmp_path / "é", weights=True)["metadata"] == {
        "epoch": "3"
    }
    assert again.sum() == -4 == again[3].sum()


def test_threads_on_one_optimizer_wait_for_each_other():
    weights = np.zeros(1 << 18, np.float32)
    opt = single(spanstep.Sgd(lr=1), weights, threads=1)

    def work():
        for _ in range(100):
            opt.set_grad("w", np.ones_like(weights))
            opt.step()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (weights == -400).all()


def test_other_threads_run_during_a_step():
    # The matrices of a stack move one after another, so they differ only while a step runs.
    weights = np.zeros((64, 256, 256), np.float32)
    opt = single(spanstep.Muon(), weights, np.ones_like(weights), threads=1)
    thread = threading.Thread(target=opt.step)
    thread.start()
    seen_partway = False
    while thread.is_alive():
        seen_partway |= bool(weights[0, 0, 0] != 0 and weights[-1, -1, -1] == 0)
    assert seen_partway


def test_the_jax_example_learns():
    with pytest.raises(SystemExit) as end:
        runpy.run_path(
            str(Path(__file__).parents[2] / "docs/examples/jax_convnet.py"), run_name="__main__"
        )
    assert end.value.code == 0


def test_state_in_memory_is_the_file(tmp_path):
    weights, gradient = gaussian(9, 5), gaussian(9, 5)
    opt = single(spanstep.AdamW(), weights, gradient)
    opt.step()
    options = {"weights": True, "metadata": {"epoch": "3"}}
    opt.save(tmp_path / "run", **options)
    stored = opt.save_bytes(**options)
    assert stored == (tmp_path / "run").read_bytes()
    again = np.zeros_like(weights)
    twin = single(spanstep.AdamW(), again, gradient)
    with pytest.raises(ValueError, match="cut short"):
        twin.load_bytes(stored[:-1])
    assert twin.load_bytes(memoryview(stored), weights=True)["metadata"] == {"epoch": "3"}
    opt.step(), twin.step()
    assert np.array_equal(weights, again)


def test_statistics_description_and_repr():
    opt, weights = spanstep.Optimizer(), np.full((8, 2, 4), 2.0)
    opt.add(opt.add_group(spanstep.Sgd(lr=0.5)), "w", weights, weights / 2, fan_out=[1, 2])
    with pytest.raises(ValueError, match="collect_stats"):
        opt.stats("w")
    opt.step(collect_stats=True)
    assert opt.stats("w") == spanstep.ParamStats(grad_norm=8, update_rms=0.5, update_ratio=0.25)
    assert opt.describe()["params"][0]["seen_as"] == [8, 8]
    assert "group 0: sgd, lr 0.5, parameters 1, weights 64" in repr(opt)


def test_help_says_what_each_option_means():
    for kind in RULES + [getattr(spanstep.recipes, name) for name in spanstep.recipes.__all__]:
        for field in dataclasses.fields(kind):
            assert re.search(rf"^{field.name}: .*\n    \S", kind.__doc__, re.M), (kind, field.name)
