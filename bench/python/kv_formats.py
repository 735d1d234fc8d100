"""Other ways to quantize keys and values, in PyTorch. Each takes [heads, tokens, dim], and gives
what it decodes to and the bits that a value takes."""

import math
from collections.abc import Callable

import spanstep
import torch

PAGE_TOKENS = 128

RoundTrip = Callable[[torch.Tensor], tuple[torch.Tensor, float]]


def rotated(round_trip: RoundTrip) -> RoundTrip:
    """The same on tokens that a Hadamard matrix has rotated, the largest that divides `dim`."""

    def through_rotation(x: torch.Tensor) -> tuple[torch.Tensor, float]:
        hadamard = torch.ones(1, 1)
        while x.shape[-1] % (2 * len(hadamard)) == 0:
            hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5)
        decoded, bits = round_trip((x.reshape(-1, len(hadamard)) @ hadamard).view(x.shape))
        return (decoded.reshape(-1, len(hadamard)) @ hadamard).view(x.shape), bits

    return through_rotation


def ggml_blocks(bits: int, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Q4_0, Q5_0 or Q8_0: an f16 step for each 32 values. Below 8 bits, the value of the largest
    size gets the lowest code."""
    blocks, half = x.reshape(-1, 32), 2 ** (bits - 1)
    peak = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    step = peak.abs() / 127 if bits == 8 else peak / -half
    codes = (blocks / step).nan_to_num(0).add(0.5).floor().clamp(-half, half - 1)
    return (codes * step.half()).view(x.shape), bits + 0.5


def even_levels(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Rounds to 16 even levels from the least to the greatest along an axis, which are f16."""
    low, high = x.aminmax(dim=axis, keepdim=True)
    zero, step = low.half().float(), ((high - low) / 15).half().float()
    return ((x - zero) / step).nan_to_num(0).round().clamp(0, 15) * step + zero


def kivi(axis: int, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Liu et al.: even levels for each 64 tokens of a key channel, or 64 channels of a value."""
    size = math.gcd(64, x.shape[axis])
    groups = x.unflatten(axis, (-1, size))
    return even_levels(groups, axis + 1).flatten(axis, axis + 1), 4 + 32 / size


def balancing_scales(tiles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales of each tile's rows and columns that even out their deviations. As KVarN's authors
    do, it takes 16 of Sinkhorn's rounds within these bounds, and keeps the most even."""
    # With these, the deviations under any scales are products of a matrix and a vector.
    tiles = tiles.double()
    moments = {2: (tiles, tiles.square()), 1: (tiles.mT, tiles.square().mT)}

    def deviations(axis: int, own: torch.Tensor, across: torch.Tensor) -> torch.Tensor:
        (first, second), count = moments[axis], tiles.shape[axis]
        spread = second @ across**-2 - (first @ across**-1).square() / count
        return (spread / (count - 1)).clamp(min=1e-16).sqrt() / own

    def rescaled(scales: torch.Tensor, deviation: torch.Tensor) -> torch.Tensor:
        return (scales * deviation.clamp(1e-3, 1e3)).clamp(math.exp(-0.3), math.exp(10))

    rows, columns = (tiles.new_ones(len(tiles), side, 1) for side in tiles.shape[1:])
    of_rows, rounds = deviations(2, rows, columns), []
    for _ in range(1 + 16):
        of_columns = deviations(1, columns, rows)
        imbalance = sum(d.amax((1, 2)) / d.amin((1, 2)) for d in (of_rows, of_columns))
        rounds.append((imbalance, rows, columns))
        columns = rescaled(columns, of_columns)
        unscaled = deviations(2, torch.ones(1), columns)
        rows = rescaled(rows, unscaled / rows)
        of_rows = unscaled / rows
    imbalances, all_rows, all_columns = map(torch.stack, zip(*rounds, strict=True))
    best = imbalances.argmin(0), torch.arange(len(tiles))
    return all_rows[best].float(), all_columns[best].float().mT


def kvarn(is_keys: bool, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Muller et al., after the rotation. A tile is a page, with a row for each channel of the keys
    or each token of the values. It is balanced, and each row then gets even levels."""
    pages = x.reshape(-1, PAGE_TOKENS, x.shape[-1])
    tiles = pages.mT if is_keys else pages
    # A row's scale folds into its levels.
    columns = balancing_scales(tiles)[1].half().float()
    decoded = even_levels(tiles / columns, 2) * columns
    bits = 4 + 32 / tiles.shape[2] + 16 / tiles.shape[1]
    return (decoded.mT if is_keys else decoded).reshape(x.shape), bits


def codebook(x: torch.Tensor) -> tuple[torch.Tensor, float]:
    """spanstep's plain quantizer, with an f16 codebook for each 32 channels of a page."""
    pages = x.reshape(-1, PAGE_TOKENS, x.shape[-1])
    lut = spanstep.Lut(bits=4, group_size=32)
    codes, books = lut.quantize(pages)
    decoded = torch.from_numpy(lut.dequantize(codes, books.astype("float16"), pages.shape))
    return decoded.view(x.shape), (4 * codes.size + 16 * books.size) / x.numel()
