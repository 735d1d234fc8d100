"""All the memory that a KV cache takes, and its error beside simple formats that take as much."""

from collections.abc import Iterator
from functools import cache, partial

import spanstep
import torch

from kv_codecs import BATCH_TOKENS, Layer
from kv_formats import PAGE_TOKENS, ggml_blocks, rotated

LENGTHS = (512, 1024, 2048, 4096, 8192)
SIMPLE_FORMATS = {f"rotated Q{bits}_0": rotated(partial(ggml_blocks, bits)) for bits in (5, 8)}
# The bits of keys and of values, in steps of half a bit for the two together.
WIDTHS = [((total + 1) // 2, total // 2) for total in range(2, 17)]


@cache
def allocated_bits(
    query_heads: int, heads: int, dim: int, tokens: int, widths: tuple[int, int], open_dtype: str
) -> float:
    """For each value of a cache that has read a prompt, and then decoded its last token."""
    kv = spanstep.KvCache(
        kv_heads=heads,
        head_dim=dim,
        key_bits=widths[0],
        value_bits=widths[1],
        open_dtype=open_dtype,
    )
    q, k = torch.zeros(query_heads, BATCH_TOKENS, dim), torch.zeros(heads, tokens, dim)
    # Only the last batch bears on the memory, so the others need not attend.
    kv.append(k[:, BATCH_TOKENS:], k[:, BATCH_TOKENS:])
    for count in BATCH_TOKENS - 1, 1:
        kv.extend(q[:, :count], k[:, :count], k[:, :count], 1.0)
    return 8 * kv.allocated_bytes / (2 * heads * tokens * dim)


def widest_within(budget: float, layer: Layer) -> tuple[int, int] | None:
    """The most bits at which a cache with an f16 open page allocates at most `budget` a value."""
    size = partial(allocated_bits, len(layer.q), len(layer.k), layer.k.shape[2], layer.tokens)
    candidates = (w for w in reversed(WIDTHS) if sum(w) / 2 < budget)
    return next((w for w in candidates if size(w, "f16") <= budget), None)


def last_outputs(layer: Layer, widths: tuple[int, int]) -> torch.Tensor:
    """Of the last page's worth of queries, which meet the open page at each of its lengths."""
    kv = layer.new_cache(key_bits=widths[0], value_bits=widths[1], open_dtype="f16")
    first = layer.tokens - PAGE_TOKENS
    # This gives the pages that `extend` would, without the time of the earlier queries' attention.
    for _, closing in layer.start(first).stretches():
        q, k, v = layer.part(kv.tokens, min(closing + 1, first))
        kv.observe(q)
        kv.append(k, v)
    return torch.from_numpy(kv.extend(*layer.part(first, layer.tokens), 1.0))


def errors_at_equal_memory(layer: Layer) -> Iterator[tuple[str, int, float, float, float]]:
    """For each simple format and length: the cache's bits, its error, and the format's error. The
    format quantizes every token, as llama.cpp does, and so has no other memory."""
    if layer.window:
        return
    for name, round_trip in SIMPLE_FORMATS.items():
        (keys, budget), (values, _) = round_trip(layer.k), round_trip(layer.v)
        for start in (layer.start(length) for length in LENGTHS if length <= layer.tokens):
            if widths := widest_within(budget, start):
                first, end = start.tokens - PAGE_TOKENS, start.tokens
                exact = start.attend(first, start.k, start.v)
                theirs = start.attend(first, keys[:, :end], values[:, :end])
                errors = [
                    relative_error(out, exact) for out in (last_outputs(start, widths), theirs)
                ]
                yield name, end, sum(widths) / 2, errors[0], errors[1]


def relative_error(out: torch.Tensor, exact: torch.Tensor) -> float:
    return float((out - exact).square().sum() / exact.square().sum())
