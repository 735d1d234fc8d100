"""Quality and memory on a trained model, with the default bits."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import spanstep_llama
from llama_host import Context, divergence, resident_mib
from llama_models import smollm2

TEXT = Path("/usr/share/common-licenses/GPL-3").read_text()
MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "llama-cpp.md").read_text()
on_a_tuned_host = pytest.mark.skipif(
    "LLAMA_CPP_LIB_PATH" in os.environ, reason="it takes minutes here; llama-versions runs it"
)


@pytest.fixture
def pair():
    """A context with the plugin, and one with an f16 cache and no flash attention."""
    with (
        closing(Context(smollm2(), True, n_ctx=4096)) as ours,
        closing(Context(smollm2(), False, n_ctx=4096, flash_attn_type=0)) as stock,
    ):
        yield ours, stock


def divergence_on(pair, tokens):
    ours, stock = (context.decode(tokens) for context in pair)
    return divergence(stock, ours)


@on_a_tuned_host
def test_prompts_and_twenty_restores_with_a_moving_prefix(pair):
    ours, _ = pair
    tokens = ours.tokenize(TEXT)
    assert (whole := divergence_on(pair, tokens[:2048])) <= 5e-4

    def probe():
        result = divergence_on(pair, tokens[2048:2304])
        for context in pair:
            context.remove(2048)
        return result

    before = probe()
    for turn in range(20):
        state = ours.save()
        ours.clear()
        ours.restore(state)
        kept = 2048 - 7 * (20 - turn)
        ours.remove(kept)
        ours.decode(tokens[kept:2048], all_logits=False)
    after = probe()
    print(f"KL {whole:.2e}; on the next tokens {before:.2e}, and after restores {after:.2e}")
    assert after <= 1.1 * before


@on_a_tuned_host
def test_five_context_shifts(pair):
    tokens = pair[0].tokenize(TEXT)
    divergence_on(pair, tokens[:1024])
    for start in range(1024, 1024 + 5 * 128, 128):
        for context in pair:
            context.shift(4, 4 + 128)
        last = divergence_on(pair, tokens[start : start + 128])
    print(f"KL after five shifts {last:.2e}")
    assert last <= 1e-3


@on_a_tuned_host
def test_memory_does_not_grow_over_200_requests():
    random = np.random.default_rng(0)
    with closing(Context(smollm2(), True, n_ctx=1024)) as context:
        tokens = context.tokenize(TEXT)
        context.decode(tokens[:768], all_logits=False)
        sizes = []
        for request in range(200):
            if request % 4 == 0:
                context.restore(context.save())
            context.remove(random.integers(680, 768))
            start = random.integers(len(tokens) - 100)
            context.decode(tokens[start : start + 768 - context.length()], all_logits=False)
            sizes.append(resident_mib())
    print(f"MiB at most, in each 50 requests: {np.reshape(sizes, (4, 50)).max(axis=1)}")
    assert max(sizes[100:]) <= max(sizes[:100]) + 1


def manuals_program():
    (program,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    return program


def test_the_manuals_python_lines(plugin, tmp_path):
    (tmp_path / "model.gguf").symlink_to(smollm2())
    (tmp_path / plugin.name).symlink_to(plugin)
    shutil.copy(spanstep_llama.__file__, tmp_path)
    command = [sys.executable, "-c", manuals_program()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "spanstep: the KV cache is in use for 30 layers" in result.stderr
    assert result.stdout.strip()


def test_a_restored_state_goes_on_with_the_bits_of_one_that_never_left():
    with closing(Context(smollm2(), True, n_ctx=2048, n_seq_max=2, kv_unified=True)) as context:
        tokens = context.tokenize(TEXT)
        context.decode(tokens[:700], all_logits=False)
        state = context.save()
        want = context.decode(tokens[700:720])
        context.clear()
        context.decode(tokens[1000:1090], 1, all_logits=False)
        context.restore(state)
        assert np.array_equal(context.decode(tokens[700:720]), want)


def test_a_shift_after_a_restore_has_the_bits_of_one_without():
    results = []
    for restores in (False, True):
        with closing(Context(smollm2(), True, n_ctx=1024)) as context:
            tokens = context.tokenize(TEXT)
            context.decode(tokens[:700], all_logits=False)
            if restores:
                context.restore(context.save())
            context.shift(600, 640)
            results.append(context.decode(tokens[700:720]))
    assert np.array_equal(*results)
