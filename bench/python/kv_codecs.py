"""Round trips of one layer's [heads, tokens, dim] keys and values, each with its bits per value."""

import ctypes
from collections.abc import Callable
from functools import partial

import torch

from binding import Handle, address

PAGE_TOKENS = 128
SINK_TOKENS = 1

Pair = tuple[torch.Tensor, torch.Tensor]
Codec = Callable[[torch.Tensor, torch.Tensor], tuple[Pair, float]]
OneSided = Callable[[torch.Tensor], tuple[torch.Tensor, float]]


def cache(library: ctypes.CDLL, bits: int, k: torch.Tensor, v: torch.Tensor) -> tuple[Pair, float]:
    heads, _, dim = k.shape
    out, size = (torch.empty(k.shape), torch.empty(v.shape)), ctypes.c_int64()
    with Handle(library, "kv", kv_heads=heads, head_dim=dim, key_bits=bits, value_bits=bits) as kv:
        kv("append", k, v)
        kv("read", 0, *out)
        kv("bytes", ctypes.pointer(size))
    return out, 8 * size.value / (2 * k.numel())


def plain(library: ctypes.CDLL, fit: str, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    pages = x.reshape(-1, PAGE_TOKENS, x.shape[-1]).clone()
    counts = ctypes.c_int64(), ctypes.c_int64()
    with Handle(library, "lut", bits=4, group_size=32, fit=fit) as lut:
        lut("sizes", pages, *map(ctypes.pointer, counts))
        codes, books = torch.empty(counts[0].value, dtype=torch.uint8), torch.empty(counts[1].value)
        lut("quantize", pages, address(codes), address(books))
        books = books.half().float()
        lut("dequantize", address(codes), address(books), pages)
    return pages.view(x.shape), (4 * codes.numel() + 16 * books.numel()) / x.numel()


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


def both_sides(one: OneSided, k: torch.Tensor, v: torch.Tensor) -> tuple[Pair, float]:
    """Keeps the sink tokens exact, as the cache does, and out of any fit."""

    def side(x: torch.Tensor) -> tuple[torch.Tensor, float]:
        hidden = torch.cat([x[:, SINK_TOKENS : 2 * SINK_TOKENS], x[:, SINK_TOKENS:]], 1)
        decoded, bits = one(hidden)
        decoded[:, :SINK_TOKENS] = x[:, :SINK_TOKENS]
        return decoded, bits + 32 * SINK_TOKENS / x.shape[1]

    (keys, bits), (values, _) = side(k), side(v)
    return (keys, values), bits


def all_codecs(library: ctypes.CDLL) -> dict[str, Codec]:
    one_sided: dict[str, OneSided] = {
        f"fit {fit}": partial(plain, library, fit) for fit in ("quantile", "density", "optimal")
    }
    one_sided |= {"Q4_0": q4_0, "rotated Q4_0": rotated_q4_0, "Q8_0": q8_0}
    codecs: dict[str, Codec] = {f"KvCache {n} bits": partial(cache, library, n) for n in (2, 3, 4)}
    return codecs | {name: partial(both_sides, one) for name, one in one_sided.items()}
