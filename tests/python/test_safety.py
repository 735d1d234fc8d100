"""No sequence of ordinary Python may crash, write to freed memory, or step stale memory."""

import array
import copy
import ctypes
import errno
import gc
import itertools
import pickle
import subprocess
import sys
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import spanstep


def ones(*shape):
    return np.ones(shape, np.float32)


def single(weights, gradient=None, rule=None, **options):
    opt = spanstep.Optimizer(**options)
    opt.add(opt.add_group(rule or spanstep.Sgd(lr=1)), "w", weights, gradient)
    return opt


class Producer:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class Copier(Producer):
    def __dlpack__(self):
        return self.values.copy().__dlpack__()


class HonestCopier(Producer):
    def __dlpack__(self, **options):
        return self.values.__dlpack__(copy=True, **options)


@pytest.mark.parametrize("kind", [Copier, HonestCopier])
def test_an_export_that_is_a_copy_is_read_anew_and_never_written(kind):
    with pytest.raises(ValueError, match="is a copy"):
        single(kind(ones(3)))
    weights, gradient = ones(3), kind(ones(3))
    opt = single(weights, gradient)
    gradient.values *= 3
    opt.step()
    assert (weights == -2).all()
    with pytest.raises(ValueError, match="is a copy"):
        opt.zero_grad()


def test_a_producer_is_followed_to_other_memory():
    weights = Producer(ones(3))
    opt, old = single(weights, ones(3)), weights.values
    weights.values = 5 * ones(3)
    opt.step()
    assert (weights.values == 4).all() and (old == 1).all()


def test_the_arrays_of_mlx_are_not_written():
    mlx_array = type("array", (Producer,), {"__module__": "mlx.core"})
    with pytest.raises(ValueError, match="read-only"):
        single(mlx_array(ones(3)))


def test_buffers_without_strides_step():
    weights, gradient = (ctypes.c_float * 2 * 3)(), (ctypes.c_float * 2 * 3)((1, 2))
    single(weights, gradient).step()
    assert list(weights[0]) == [-1, -2]


def test_bound_memory_cannot_be_resized():
    weights, gradient = ones(8), array.array("f", [1] * 4)
    opt = single(weights[:4], gradient)
    with pytest.raises(ValueError, match="resize"):
        weights.resize(1 << 20, refcheck=False)
    with pytest.raises(BufferError):
        gradient.extend([0] * 1000)
    opt.step()
    assert weights.sum() == 4


def test_an_array_that_is_not_aligned_is_to_be_copied():
    with pytest.raises(ValueError, match="not aligned.*copy"):
        single(np.frombuffer(bytearray(17), np.float32, 4, 1))


@pytest.mark.parametrize("rows", [np.array([True, False]), [True, False], [0.0, 1.0]])
def test_rows_are_no_mask(rows):
    with pytest.raises(TypeError, match="whole numbers"):
        single(ones(2, 3)).set_grad_rows("w", rows, ones(2, 3))


def test_the_interpreter_exits_while_daemon_threads_step():
    program = """
import threading, time, numpy as np, spanstep
class Slow:
    def __del__(self, sleep=time.sleep): sleep(0.2)
def work(started):
    opt, w = spanstep.Optimizer(threads=1), np.ones(1 << 18, np.float32)
    opt.add(opt.add_group(spanstep.AdamW()), "w", w, w.copy())
    while opt.step().applied: started.set()
for _ in range(2):
    started = threading.Event()
    threading.Thread(target=work, args=[started], daemon=True).start()
    started.wait()
spanstep.slow = Slow()
"""
    end = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (end.returncode, end.stderr) == (0, b"")


def interruptions(prepare, act):
    """Yields `prepare()` after `act` was interrupted on it, at each bytecode of the package."""
    for place in itertools.count():
        subject, left = prepare(), itertools.count(place, -1)

        def trace(frame, event, _, left=left):
            frame.f_trace_opcodes = True
            if "spanstep" not in frame.f_globals["__name__"]:
                return None
            if event == "opcode" and next(left) == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            act(subject)
            assert place > 20
            return
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        yield subject


def test_an_interrupted_set_grad_keeps_alive_what_it_bound():
    def prepare():
        weights, gradients = np.zeros(4, np.float32), [ones(4), np.full(4, 2, np.float32)]
        return single(weights, gradients[0]), weights, gradients

    for opt, weights, gradients in interruptions(prepare, lambda s: s[0].set_grad("w", s[2][1])):
        watched = [weakref.ref(gradient) for gradient in gradients]
        gradients.clear()
        opt.step()
        assert watched[int(-weights[0]) - 1]() is not None


def test_the_report_of_an_interrupted_step_is_true():
    def prepare():
        weights = np.zeros(4, np.float32)
        return single(weights, ones(4)), weights

    for opt, weights in interruptions(prepare, lambda subject: subject[0].step()):
        assert opt.last_report.applied == opt.last_report.stepped == -weights[0]


def test_interrupted_updates_lose_nothing_and_leave_nothing_bound():
    weights, gradients = {"w": ones(4)}, {"w": 2 * ones(4)}

    def prepare():
        opt = spanstep.Optimizer()
        opt.declare(opt.add_group(spanstep.Sgd(lr=1)), "w", weights["w"])
        return opt

    for opt in interruptions(prepare, lambda opt: opt.updates(weights, gradients)):
        assert opt.last_report.applied == opt.describe()["params"][0]["steps"]
        assert (
            (opt.last_updates["w"] == -2).all() if opt.last_report.applied else not opt.last_updates
        )
        assert opt.step().stepped == 0 and (weights["w"] == 1).all()


COPIES = [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))]


@pytest.mark.parametrize("duplicate", COPIES)
def test_an_optimizer_that_is_copied_with_its_arrays_steps_the_copies(duplicate):
    random = np.random.default_rng(3)
    arrays = {"flat": random.normal(size=40), "view": random.normal(size=24).reshape(6, 4)}
    arrays |= {"table": ones(5, 2), "grad": random.normal(size=(6, 4))}
    opt = spanstep.Optimizer(max_grad_norm=0.5, seed=7)
    groups = opt.add_recipe(spanstep.recipes.OfficialMuonWithAuxAdam())
    opt.set_rule(groups.matrix, lr=0.3)
    opt.add(groups, "view", arrays["view"], arrays["grad"], fan_out=-1)
    opt.add(groups, "part", arrays["flat"][8:32].reshape(4, 6).T, arrays["grad"])
    opt.add(opt.add_group(spanstep.AdamW(), state_dtype="bf16"), "table", arrays["table"])
    opt.set_grad_rows("table", [3], ones(1, 2))
    opt.declare(groups, "declared", jnp.ones((2, 3, 4), jnp.bfloat16))
    opt.step()
    before = copy.deepcopy(arrays)
    twin, twins = duplicate((opt, arrays))
    gc.collect()
    assert twin.step().stepped == 3
    assert all(np.array_equal(arrays[name], before[name]) for name in arrays)
    opt.step()
    assert all(np.array_equal(arrays[name], twins[name]) for name in arrays)
    assert twin.describe() == opt.describe()
    twin.add(groups, "bias", ones(3))
    assert twin.describe()["params"][-1]["group"] == groups.partner


@pytest.mark.parametrize("duplicate", COPIES)
def test_caches_quantizers_and_schedules_are_copied(duplicate):
    keys = np.random.default_rng(4).normal(size=(2, 400, 32)).astype(np.float32)
    cache = spanstep.KvCache(kv_heads=2, head_dim=32, key_bits=3).fork()
    cache.observe(keys[:, :9])
    cache.append(keys[:, :200], keys[:, :200])
    twin = duplicate(cache)
    for each in cache, twin:
        each.append(keys[:, 200:], keys[:, 200:])
    assert np.array_equal(twin.attend(keys[:, 0], 0.1), cache.attend(keys[:, 0], 0.1))
    lut = spanstep.Lut(bits=2)
    assert duplicate(lut).pack(keys[0]).stored == duplicate(lut.pack(keys[0])).stored
    assert duplicate(spanstep.schedule("linear", total_steps=4))(1) == 0.75


def test_options_that_are_not_finite():
    weights = ones(1)
    single(weights, 100 * ones(1), max_grad_norm=np.inf).step()
    assert weights == -99
    with pytest.raises(ValueError, match="lr is nan"):
        single(weights, rule=spanstep.Sgd(lr=np.float32("nan")))


def test_file_errors_have_their_classes(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent") as error:
        single(ones(1)).load(tmp_path / "absent")
    assert error.value.errno == errno.ENOENT
    with pytest.raises(FileNotFoundError):
        spanstep.KvCache(kv_heads=1, head_dim=8).save(tmp_path / "absent" / "cache")


def test_weights_load_into_a_dict(tmp_path):
    def declared(weights):
        opt = spanstep.Optimizer()
        group = opt.add_group(spanstep.AdamW())
        opt.declare(group, "jax", weights["jax"])
        opt.declare(group, "numpy", weights["numpy"])
        opt.add(group, "bound", weights["bound"])
        return opt

    saved = {"jax": jnp.full(3, 2, jnp.bfloat16), "numpy": 2 * ones(3), "bound": 2 * ones(3)}
    declared(saved).save(tmp_path / "run", weights=saved)
    first = {"jax": jnp.ones(3, jnp.bfloat16), "numpy": ones(3), "bound": ones(3)}
    weights = dict(first)
    declared(weights).load(tmp_path / "run", weights=weights)
    assert all((weights[name] == 2).all() for name in saved)
    assert type(weights["jax"]) is type(first["jax"]) and (first["jax"] == 1).all()
    assert weights["numpy"] is first["numpy"]


def test_a_removed_parameter_lets_go_of_its_arrays_and_its_name():
    weights, gradient = ones(3), ones(3)
    opt, watched = (
        single(weights, gradient, spanstep.Sgd(lr=1, momentum=0.5)),
        weakref.ref(gradient),
    )
    opt.step()
    opt.reset("w")
    opt.step()
    assert (weights == -1).all()
    del gradient
    opt.remove("w")
    assert watched() is None and opt.step().stepped == 0
    for call in opt.remove, opt.reset:
        with pytest.raises(KeyError, match='no parameter is named "w"'):
            call("w")
    with pytest.raises(ValueError, match="shape"):
        opt.add(0, "w", weights, ones(4))
    opt.add(0, "w", weights, ones(3))
    assert pickle.loads(pickle.dumps(opt)).step().stepped == 1


def test_an_interrupted_add_or_remove_happens_whole_or_not_at_all():
    def act(opt):
        opt.add(0, "new", ones(3), ones(3))
        opt.remove("w")

    for opt in interruptions(lambda: single(ones(3), ones(3)), act):
        gc.collect(0)
        names = [param["name"] for param in opt.describe()["params"]]
        assert opt.step().stepped == len(names)
        for name in names:
            opt.remove(name)


def test_updates_of_bf16_weights_add_up():
    weights, opt = jnp.ones(3, jnp.bfloat16), spanstep.Optimizer()
    opt.declare(opt.add_groups(spanstep.Muon(), spanstep.AdamW()), "w", weights)
    for _ in range(200):
        weights += opt.updates({"w": weights}, {"w": ones(3)})["w"].astype(jnp.bfloat16)
    assert (weights == jnp.bfloat16(0.8)).all()


def test_a_pickled_quantizer_keeps_its_fit():
    values = np.array([[0] * 29 + [1, 2, 3]], np.float32)
    old = spanstep.Lut.__new__(spanstep.Lut)
    old.__setstate__({"options": {}})  # As 0.4 stored `Lut()`.
    for lut, last in (old, 2.5), (spanstep.Lut(), 3):
        twin = pickle.loads(pickle.dumps(lut))
        assert twin.unpack(twin.pack(values))[0, -1] == last
