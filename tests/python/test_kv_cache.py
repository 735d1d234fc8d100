import numpy as np
import pytest
import spanstep

random = np.random.default_rng(3)
OPTIONS = {"kv_heads": 2, "head_dim": 32, "value_dim": 24}


def text(tokens):
    shapes = (6, tokens, 32), (2, tokens, 32), (2, tokens, 24)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("more", [{}, {"window_tokens": 200, "soft_cap": 3, "open_dtype": "f16"}])
def test_extend_gives_a_prompt_what_single_tokens_get(more):
    queries, keys, values = text(300)
    whole, single = (spanstep.KvCache(**OPTIONS, **more) for _ in range(2))
    out = whole.extend(queries, keys, values, 0.2)
    assert (out.shape, out.dtype, whole.tokens) == ((6, 300, 24), np.float32, 300)
    for t in range(300):
        single.observe(queries[:, t])
        single.append(keys[:, t : t + 1], values[:, t : t + 1])
        assert np.allclose(out[:, t], single.attend(queries[:, t], 0.2), atol=1e-5)


def test_extend_takes_one_token_with_queries_in_two_axes():
    queries, keys, values = text(1)
    out = spanstep.KvCache(**OPTIONS).extend(queries[:, 0], keys, values, 0.2)
    assert np.allclose(out, values[:, 0].repeat(3, axis=0))


def test_an_error_in_mid_prompt_leaves_the_cache_as_it_was(tmp_path):
    cache = spanstep.KvCache(**OPTIONS)
    cache.extend(*text(100), 0.2)
    cache.save(tmp_path / "before")
    queries, keys, values = text(400)
    queries[:, 350], keys[:, 350] = 9e14, 9e17
    with pytest.raises(ValueError, match="overflow"):
        cache.extend(queries, keys, values, 1e7)
    with pytest.raises(ValueError, match="400"):
        cache.extend(queries[:, 1:], keys, values, 0.2)
    cache.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_ranges_mask_each_token_and_erase_closes_the_gap():
    zeros, values = np.zeros((1, 3, 1), np.float32), np.float32([[[1], [2], [6]]])
    cache = spanstep.KvCache(kv_heads=1, head_dim=1)
    out, sums = cache.extend_within(zeros, zeros, values, 1, [(0, 3), (1, 3), (1, 3)])
    assert out.ravel().tolist() == [1, 2, 4] and np.allclose(np.exp(sums), [[1, 1, 2]])
    cache.erase(1, 2)
    assert cache.attend_within(zeros, 1, [(0, 2), (1, 2), (0, 0)])[0].ravel().tolist() == [
        3.5,
        6,
        0,
    ]
    for wrong, cause in (
        ([(0, 2)], "there are 1"),
        ([(0.0, 2.0)] * 3, "whole"),
        ([(0, 3)] * 3, "up to 3"),
    ):
        with pytest.raises(ValueError, match=cause):
            cache.attend_within(zeros, 1, wrong)
