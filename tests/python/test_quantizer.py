import numpy as np
import pytest
import spanstep

random = np.random.default_rng(2)


def test_a_lut_round_trips_loose_and_packed():
    values = random.normal(size=(64, 96)).astype(np.float32)
    lut = spanstep.Lut(bits=6, group_size=32)
    codes, books = lut.quantize(values)
    assert np.square(lut.dequantize(codes, books, values.shape) - values).mean() < 0.005
    with pytest.raises(ValueError, match="entries"):
        lut.dequantize(codes[1:], books, values.shape)
    page = spanstep.PackedPage(lut.pack(values).stored)
    decoded = lut.unpack(page)
    assert np.square(decoded - values).mean() < 0.005
    assert np.allclose(lut.scores(page, values[:3]), values[:3] @ decoded.T, atol=1e-3)
    assert np.allclose(lut.mix(page, values.T[:3]), values.T[:3] @ decoded, atol=1e-3)
    with pytest.raises(ValueError):
        spanstep.PackedPage(page.stored[:-1])


def test_a_cache_attends_forks_and_loads(tmp_path):
    keys, values = (random.normal(size=(2, 300, dim)).astype(np.float32) for dim in (64, 32))
    queries = random.normal(size=(2, 64)).astype(np.float32)
    cache = spanstep.KvCache(kv_heads=2, head_dim=64, value_dim=32)
    cache.observe(queries)
    cache.append(keys, values)
    k, v = cache.read(0, cache.tokens)
    odds = np.exp(np.einsum("hd,htd->ht", queries, k) / 8)
    expected = np.einsum("ht,htd->hd", odds, v) / odds.sum(1, keepdims=True)
    # Its products round the queries and the weights to bytes.
    assert np.linalg.norm(cache.attend(queries, 1 / 8) - expected) < 0.02 * np.linalg.norm(expected)
    assert np.allclose(cache.attend_part(queries, 1 / 8, 0, 300)[1], np.log(odds.sum(1)), atol=1e-3)
    assert 0 < cache.bytes < cache.allocated_bytes

    twin = cache.fork()
    cache.save(tmp_path / "cache")
    twin.truncate(10)
    assert (twin.tokens, cache.tokens) == (10, 300)
    twin.load(tmp_path / "cache")
    assert np.array_equal(twin.read(0, 300)[0], k)
    with pytest.raises(ValueError, match="f64"):
        cache.append(keys.astype(np.float64), values)
