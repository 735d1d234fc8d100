"""Causal attention of one layer, through the KV cache and through its rivals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import spanstep
import torch

from kv_formats import PAGE_TOKENS, RoundTrip, codebook, ggml_blocks, kivi, kvarn, rotated

DRAFT_TOKENS = 32
BATCH_TOKENS = 512


@dataclass
class Layer:
    """Scaled queries, keys and values, each [heads, tokens, dim]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    window: int = 0

    @property
    def tokens(self) -> int:
        return int(self.k.shape[1])

    @property
    def sinks(self) -> int:
        """A cache's window always sees its sinks, and a model's window does not."""
        return 0 if self.window else 1

    def part(self, first: int, end: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.q[:, first:end], self.k[:, first:end], self.v[:, first:end]

    def start(self, tokens: int) -> "Layer":
        return Layer(*self.part(0, tokens), self.window)

    def attend(self, first: int, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """With the queries from `first` up to the last of these keys."""
        end = keys.shape[1]
        age = torch.arange(first, end)[:, None] - torch.arange(end)
        seen = (age >= 0) & (age < (self.window or end))
        batch = self.q[None, :, first:end], keys[None], values[None]
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*batch, seen, scale=1, enable_gqa=True)[0]

    def batches(self) -> list[tuple[int, int]]:
        return list(pairwise([*range(0, self.tokens, BATCH_TOKENS), self.tokens]))

    def stretches(self) -> list[tuple[int, int]]:
        """From each token whose arrival closes a page to the next, and from the first token."""
        closings = range(PAGE_TOKENS + DRAFT_TOKENS - 1, self.tokens, PAGE_TOKENS)
        return list(pairwise([0, *closings, self.tokens]))

    def exact(self) -> torch.Tensor:
        parts = [self.attend(a, self.k[:, :b], self.v[:, :b]) for a, b in self.batches()]
        return torch.cat(parts, 1)

    def new_cache(self, **options: Any) -> spanstep.KvCache:
        shape = {"kv_heads": len(self.k), "head_dim": self.k.shape[2]}
        return spanstep.KvCache(
            **shape, sink_tokens=self.sinks, window_tokens=self.window, **options
        )


# Each gives its outputs, and the bits that a value of a closed page takes.
Codec = Callable[[Layer], tuple[torch.Tensor, float]]
Feed = Callable[[spanstep.KvCache, Layer], list[Any]]


def by_extend(cache: spanstep.KvCache, layer: Layer) -> list[Any]:
    return [cache.extend(*layer.part(*batch), 1.0) for batch in layer.batches()]


def by_three_calls(cache: spanstep.KvCache, layer: Layer) -> list[Any]:
    outputs = []
    for q, k, v in (layer.part(*batch) for batch in layer.batches()):
        cache.observe(q)
        cache.append(k, v)
        outputs.append(cache.attend(q, 1.0))
    return outputs


def without_observe(cache: spanstep.KvCache, layer: Layer) -> list[Any]:
    """Each query sees the same tokens quantized as under `extend`."""
    outputs = []
    for q, k, v in (layer.part(*stretch) for stretch in layer.stretches()):
        cache.append(k, v)
        outputs.append(cache.attend(q, 1.0))
    return outputs


def through_cache(
    feed: Feed, bits: int, open_dtype: str, layer: Layer
) -> tuple[torch.Tensor, float]:
    widths = {"key_bits": bits, "value_bits": bits}
    outputs = feed(layer.new_cache(**widths, open_dtype=open_dtype), layer)
    dim = layer.k.shape[2]
    page = spanstep.KvCache(kv_heads=1, head_dim=dim, sink_tokens=0, draft_tokens=0, **widths)
    page.append(layer.k[:1, :PAGE_TOKENS], layer.v[:1, :PAGE_TOKENS])
    return torch.cat([*map(torch.from_numpy, outputs)], 1), 8 * page.bytes / (2 * PAGE_TOKENS * dim)


def through_rival(keys: RoundTrip, values: RoundTrip, layer: Layer) -> tuple[torch.Tensor, float]:
    """The sinks and the open page are exact, as in the cache, and the sinks are out of any fit."""
    closed = PAGE_TOKENS * (len(layer.stretches()) - 1)

    def decoded(round_trip: RoundTrip, x: torch.Tensor) -> tuple[torch.Tensor, float]:
        hidden = torch.cat([x[:, layer.sinks : 2 * layer.sinks], x[:, layer.sinks : closed]], 1)
        result, bits = round_trip(hidden)
        result[:, : layer.sinks] = x[:, : layer.sinks]
        return result, bits

    (k, key_bits), (v, value_bits) = decoded(keys, layer.k), decoded(values, layer.v)
    parts = []
    for pages, (first, end) in enumerate(layer.stretches()):
        coded = pages * PAGE_TOKENS
        seen_keys = torch.cat([k[:, :coded], layer.k[:, coded:end]], 1)
        seen_values = torch.cat([v[:, :coded], layer.v[:, coded:end]], 1)
        parts.append(layer.attend(first, seen_keys, seen_values))
    return torch.cat(parts, 1), (key_bits + value_bits) / 2


def all_codecs() -> dict[str, Codec]:
    caches = {
        **{f"KvCache, {bits} bits": (by_extend, bits, "f32") for bits in (2, 3, 4)},
        "KvCache, f16 open page": (by_extend, 4, "f16"),
        "KvCache, bf16 open page": (by_extend, 4, "bf16"),
        "KvCache, three calls": (by_three_calls, 4, "f32"),
        "KvCache, no observe": (without_observe, 4, "f32"),
    }
    q4_0 = rotated(partial(ggml_blocks, 4))
    rivals: dict[str, tuple[RoundTrip, RoundTrip]] = {
        "KVarN": (rotated(partial(kvarn, True)), rotated(partial(kvarn, False))),
        "KIVI": (partial(kivi, 1), partial(kivi, 2)),
        "Rotated Q4_0": (q4_0, q4_0),
        "Lut": (codebook, codebook),
    }
    return {name: partial(through_cache, *how) for name, how in caches.items()} | {
        name: partial(through_rival, *sides) for name, sides in rivals.items()
    }
