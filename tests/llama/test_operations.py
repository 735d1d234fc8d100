"""Each scenario runs with the plugin and without it, on small random models."""

from contextlib import closing

import llama_cpp
import numpy as np
import pytest

import tiny_models as tiny
from llama_host import Context

SERVED = [tiny.llama, tiny.gemma2, tiny.gpt_oss, tiny.gemma4]
ROUNDING = 0.03  # What 8 bits may move a token's logits by. One lost token moves them by more.
ON_DEVICE = 2  # LLAMA_STATE_SEQ_FLAGS_ON_DEVICE


@pytest.fixture(autouse=True)
def eight_bits(monkeypatch):
    """Rounding then hides no mistake."""
    monkeypatch.setenv("SPANSTEP_KV_BITS", "8")


def text(count, seed=0):
    return np.random.default_rng([count, seed]).integers(100, size=count).tolist()


def opened(describe, on_plugin, **options):
    defaults = {"n_ctx": 3072, "n_seq_max": 3, "kv_unified": True, "swa_full": False}
    return closing(Context(tiny.model(describe), on_plugin, **defaults | options))


def worst_error(got, want):
    return (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max()


def difference(describe, scenario, stock_options=(), **options):
    results = []
    for on_plugin, own_options in ((True, options), (False, options | dict(stock_options))):
        with opened(describe, on_plugin, **own_options) as context:
            results.append(np.concatenate(list(scenario(context))))
    return worst_error(*results)


def batches(context):
    for count in (1, 2, 600, 1, 1, 129, 17, 1):
        yield context.decode(text(count))


def clients(context):
    yield context.decode(text(500), [0] * 300 + [1] * 190 + [2] * 10)
    for step in range(170):
        yield context.decode(text(3, step), [0, 1, 2])
    context.remove(0, sequence=1)
    yield context.decode(text(402), [0] + [1] * 400 + [2])


def prefixes_and_drafts(context):
    yield context.decode(text(400))
    context.remove(250)
    for step in range(80):
        yield context.decode(text(8, step))
        context.remove(context.length() - step % 8)


def copies(context):
    yield context.decode(text(300))
    context.copy(0, 1)
    for step in range(170):
        if step == 100:
            context.copy(1, 2)
        sequences = [0, 1, 2] if step >= 100 else [0, 1]
        yield context.decode(text(len(sequences), step), sequences)


def restores(context):
    for step in range(6):
        yield context.decode(text(120, step), [0, 1] * 60)
        state = context.save(0)
        context.remove(0)
        yield context.decode(text(40, step), 2)
        context.restore(state, 0)
        context.remove(context.length() - 7)
    context.restore(context.save(1, ON_DEVICE), 1, ON_DEVICE)
    yield context.decode(text(10), 1)
    context.clear()
    yield context.decode(text(200))


def shifts(context):
    yield context.decode(text(500), [0] * 400 + [1] * 100)
    for step in range(5):
        context.shift(4, 154)
        yield context.decode(text(151, step), [0] * 150 + [1])


def image(context):
    yield context.decode(text(100))
    llama_cpp.llama_set_causal_attn(context.handle, False)
    yield context.decode(text(180))
    llama_cpp.llama_set_causal_attn(context.handle, True)
    yield context.decode(text(50))


SCENARIOS = [batches, clients, prefixes_and_drafts, copies, restores, shifts, image]


@pytest.mark.parametrize("unified", [True, False])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("describe", SERVED)
def test_it_follows_llama_cpps_own_cache(describe, scenario, unified, said):
    # llama.cpp shifts only a cache that keeps what has left the window.
    options = {"kv_unified": unified, "swa_full": scenario is shifts}
    # Its flash attention sums the values in f16, and errs more than 8 bits do.
    error = difference(describe, scenario, {"flash_attn_type": 0}, **options)
    assert 0 < error < ROUNDING
    assert said()
    assert all("in use" in line and "keys of 8 bits" in line for line in said())


@pytest.mark.parametrize("describe", SERVED)
def test_the_bound_would_show_one_lost_token(describe):
    with opened(describe, False) as context:
        context.decode(text(400))
        want = context.decode(text(50))
        context.remove(400)
        context.remove(300, 301)
        assert worst_error(context.decode(text(50)), want) > ROUNDING


def test_recurrent_layers_stay_with_llama_cpp_and_the_others_are_served(said):
    assert 0 < difference(tiny.lfm2, clients) < ROUNDING
    assert "in use for 1 layers" in said()[0]


@pytest.mark.parametrize(
    ("describe", "options", "advice"),
    [
        (tiny.bloom, {}, "ALiBi"),
        (tiny.deepseek2, {}, "MLA"),
        (tiny.llama, {"flash_attn_type": 0}, "-fa on"),
        (tiny.llama, {"type_k": 8, "type_v": 8}, "leave -ctk and -ctv at f16"),
        (tiny.llama, {"type_k": 8}, "leave -ctk and -ctv at f16"),
        (tiny.llama, {"type_v": 0}, "leave -ctk and -ctv at f16"),
    ],
)
@pytest.mark.parametrize("scenario", [restores, copies])
def test_what_it_cannot_serve_gets_stock_results_and_a_reason(
    describe, options, advice, scenario, said
):
    assert difference(describe, scenario, kv_unified=scenario is restores, **options) < 1e-5
    (line,) = said()
    assert "keeps its own KV cache" in line
    assert advice in line


@pytest.mark.parametrize("saved_on_plugin", [True, False])
def test_a_state_moves_between_the_plugin_and_stock(saved_on_plugin):
    with opened(tiny.llama, saved_on_plugin) as one, opened(tiny.llama, not saved_on_plugin) as two:
        one.decode(text(700))
        two.restore(one.save())
        assert worst_error(two.decode(text(20)), one.decode(text(20))) < ROUNDING


def test_a_state_that_is_cut_short_or_damaged_is_refused_and_the_context_goes_on(said):
    with opened(tiny.llama, True) as context:
        want = context.decode(text(300))
        state = context.save()
        with pytest.raises(RuntimeError):
            context.restore(state[: len(state) // 2])
        context.restore(state[:-2] + b"\x00\x7e")
        with pytest.raises(RuntimeError):
            context.decode(text(1))
        assert "not finite" in said()[-1]
        context.remove(0)
        assert worst_error(context.decode(text(300)), want) < 1e-5


def test_threads_do_not_change_the_bits():
    results = []
    for threads in (1, 3):
        with opened(tiny.llama, True, n_threads=threads, n_threads_batch=threads) as context:
            results.append(np.concatenate(list(clients(context))))
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("bits", "line"), [("", "4 bits and values of 4"), (" 5, 3", "5 bits and values of 3")]
)
def test_the_environment_sets_the_bits(bits, line, monkeypatch, said):
    monkeypatch.setenv("SPANSTEP_KV_BITS", bits)
    with opened(tiny.llama, True) as context:
        context.decode(text(1))
    assert line in said()[0]


@pytest.mark.parametrize("bits", ["0", "9", "44", "q4_0", "4,", "4.5"])
def test_wrong_bits_are_refused_at_start_up(bits, monkeypatch, said):
    monkeypatch.setenv("SPANSTEP_KV_BITS", bits)
    with pytest.raises(RuntimeError):
        opened(tiny.llama, True)
    assert f'SPANSTEP_KV_BITS is "{bits}"' in said()[0]
