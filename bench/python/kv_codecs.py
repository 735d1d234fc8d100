"""Causal attention of one layer through each codec, as if the model decoded token by token."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import spanstep
import torch

PAGE_TOKENS = 128
DRAFT_TOKENS = 32


@dataclass
class Layer:
    """Scaled queries, keys and values, each [heads, tokens, dim]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    window: int = 0

    @property
    def sinks(self) -> int:
        """A cache's window always sees its sinks, and a model's window does not."""
        return 0 if self.window else 1

    def attend(self, first: int, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """With the queries from `first` up to the last of these keys."""
        end = keys.shape[1]
        age = torch.arange(first, end)[:, None] - torch.arange(end)
        seen = (age >= 0) & (age < (self.window or end))
        batch = self.q[None, :, first:end], keys[None], values[None]
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*batch, seen, scale=1, enable_gqa=True)[0]

    def exact(self) -> torch.Tensor:
        return self.attend(0, self.k, self.v)

    def closings(self) -> range:
        """The tokens whose arrival closes a page."""
        return range(PAGE_TOKENS + DRAFT_TOKENS - 1, self.k.shape[1], PAGE_TOKENS)


# Each gives its result and the bits that a value of a closed page takes where no window
# frees any.
Codec = Callable[[Layer], tuple[torch.Tensor, float]]
RoundTrip = Callable[[torch.Tensor], tuple[torch.Tensor, float]]


def through_cache(bits: int, observe: bool, layer: Layer) -> tuple[torch.Tensor, float]:
    """Between two closings the cache's codes do not change, so one call serves those tokens."""
    heads, tokens, dim = layer.k.shape
    out, starts, sizes = torch.empty(layer.q.shape), [0, *layer.closings()], []
    options = {"key_bits": bits, "value_bits": bits, "sink_tokens": layer.sinks}
    cache = spanstep.KvCache(kv_heads=heads, head_dim=dim, window_tokens=layer.window, **options)
    observed = 0
    for first, end in zip(starts, [*starts[1:], tokens], strict=True):
        if observe:
            cache.observe(layer.q[:, observed : first + 1])
            observed = first + 1
        cache.append(layer.k[:, first:end], layer.v[:, first:end])
        out[:, first:end] = torch.from_numpy(cache.attend(layer.q[:, first:end], 1.0))
        sizes.append(cache.bytes)
    return out, 8 * (sizes[2] - sizes[1]) / (2 * heads * PAGE_TOKENS * dim)


def through_rival(keys: RoundTrip, values: RoundTrip, layer: Layer) -> tuple[torch.Tensor, float]:
    """The sinks and the open page are exact, as in the cache, and the sinks are out of any fit."""
    tokens, closed = layer.k.shape[1], PAGE_TOKENS * len(layer.closings())

    def decoded(round_trip: RoundTrip, x: torch.Tensor) -> tuple[torch.Tensor, float]:
        hidden = torch.cat([x[:, layer.sinks : 2 * layer.sinks], x[:, layer.sinks : closed]], 1)
        result, bits = round_trip(hidden)
        result[:, : layer.sinks] = x[:, : layer.sinks]
        return result, bits

    (k, key_bits), (v, value_bits) = decoded(keys, layer.k), decoded(values, layer.v)
    starts, parts = [0, *layer.closings()], []
    for pages, (first, end) in enumerate(zip(starts, [*starts[1:], tokens], strict=True)):
        coded = pages * PAGE_TOKENS
        seen_keys = torch.cat([k[:, :coded], layer.k[:, coded:end]], 1)
        seen_values = torch.cat([v[:, :coded], layer.v[:, coded:end]], 1)
        parts.append(layer.attend(first, seen_keys, seen_values))
    return torch.cat(parts, 1), (key_bits + value_bits) / 2


def codebook(x: torch.Tensor) -> tuple[torch.Tensor, float]:
    pages = x.reshape(-1, PAGE_TOKENS, x.shape[-1])
    lut = spanstep.Lut(bits=4, group_size=32, fit="density")
    codes, books = lut.quantize(pages)
    decoded = torch.from_numpy(lut.dequantize(codes, books.astype("float16"), pages.shape))
    return decoded.view(x.shape), (4 * codes.size + 16 * books.size) / x.numel()


def kivi(axis: int, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Liu et al.: 16 even levels from the least to the greatest of each 64 along an axis."""
    size = math.gcd(64, x.shape[axis])
    groups = x.unflatten(axis, (-1, size))
    low, high = groups.aminmax(dim=axis + 1, keepdim=True)
    zero, step = low.half().float(), ((high - low) / 15).half().float()
    codes = ((groups - zero) / step).nan_to_num(0).round().clamp(0, 15)
    return (codes * step + zero).flatten(axis, axis + 1), 4 + 32 / size


def q4_0(x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """ggml's format: blocks of 32, whose value of the largest size becomes -8 steps."""
    blocks = x.reshape(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    codes = (blocks / step).nan_to_num(0).add(0.5).floor().clamp(-8, 7)
    return (codes * step.half()).view(x.shape), 4.5


def q8_0(x: torch.Tensor) -> tuple[torch.Tensor, float]:
    blocks = x.reshape(-1, 32)
    step = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / step).nan_to_num(0).round() * step.half()).view(x.shape), 8.5


def rotated_q4_0(x: torch.Tensor) -> tuple[torch.Tensor, float]:
    dim = x.shape[-1]
    hadamard = torch.ones(1, 1)
    while dim % (2 * len(hadamard)) == 0:
        hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5)
    decoded, bits = q4_0(x.reshape(-1, len(hadamard)) @ hadamard)
    return (decoded @ hadamard).view(x.shape), bits


def all_codecs() -> dict[str, Codec]:
    codecs: dict[str, Codec] = {
        f"KvCache {bits} bits": partial(through_cache, bits, True) for bits in (2, 3, 4)
    }
    codecs["KvCache 4 bits, no observe"] = partial(through_cache, 4, False)
    codecs["KIVI"] = partial(through_rival, partial(kivi, 1), partial(kivi, 2))
    both_sides: dict[str, RoundTrip] = {
        "rotated Q4_0": rotated_q4_0,
        "Q4_0": q4_0,
        "Lut": codebook,
        "Q8_0": q8_0,
    }
    return codecs | {name: partial(through_rival, one, one) for name, one in both_sides.items()}
