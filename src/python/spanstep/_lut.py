"""The lookup-table quantizer."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from . import _core
from ._buffers import Array, Floats, raw, readable, writable
from ._keywords import LutOptions
from ._options import encoded

if TYPE_CHECKING:
    from typing_extensions import Unpack


class PackedPage:
    """One quantized [tokens, dim] page. `stored` is its bytes, from which it can be made again."""

    def __init__(self, stored: bytes) -> None:
        self._adopt(_core.PackedPage(raw(stored)))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedPage, (self.stored,)

    def _adopt(self, page: Any) -> None:
        self._core = page
        info: tuple[bytes, int, int] = page.describe()
        self.stored, self.tokens, self.dim = info


class Lut:
    """Quantizes [tokens, dim] or [pages, tokens, dim] with fitted tables.

    bits: Of a code, 1 to 8. By default 4.
    group_size: How many columns share a codebook.
    segment_count: How many runs of tokens get codebooks of their own.
    fit, refine_steps: How levels are found, and in how many steps of Lloyd's algorithm.
    preconditioner, precondition_strength: "tanh" fits on values squashed that strongly.
    codebook_dtype: The type of the levels in a packed page.
    threads, isa: As for `Optimizer`.
    """

    def __init__(self, **options: "Unpack[LutOptions]") -> None:
        self._core, self._lock = _core.Lut(encoded(options)), threading.RLock()
        self._options = options

    def __getstate__(self) -> dict[str, Any]:
        return {"options": {"fit": "density", **self._options}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Lut.__init__(self, **{"fit": "quantile", **state["options"]})  # What 0.4 left unsaid.

    def quantize(self, values: Array) -> tuple[npt.NDArray[np.uint8], Floats]:
        """The codes and the codebooks, both flat."""
        buffer = readable(values, "values")
        code_count, level_count = self._core.sizes(buffer)
        codes, books = np.empty(code_count, np.uint8), np.empty(level_count, np.float32)
        with self._lock:
            self._core.quantize(buffer, writable(codes, "codes"), writable(books, "codebooks"))
        return codes, books

    def dequantize(self, codes: Array, codebooks: Array, shape: Sequence[int]) -> Floats:
        """`shape` is that of the values that were quantized."""
        out = np.empty(shape, np.float32)
        given: list[npt.NDArray[Any]] = [
            np.ascontiguousarray(codes).astype(np.uint8, casting="safe", copy=False),
            np.ascontiguousarray(codebooks, np.float32),
        ]
        with self._lock:
            self._core.dequantize(*(readable(own, "codes") for own in given), writable(out, "out"))
        return out

    def pack(self, values: Array) -> PackedPage:
        """Quantizes one [tokens, dim] page into its packed form."""
        page = PackedPage.__new__(PackedPage)
        with self._lock:
            page._adopt(self._core.pack(readable(values, "values")))
        return page

    def unpack(self, page: PackedPage) -> Floats:
        """Decodes a page, whatever this object's options."""
        out = np.empty((page.tokens, page.dim), np.float32)
        with self._lock:
            self._core.unpack(page._core, 0, writable(out, "out"))
        return out

    def scores(self, keys: PackedPage, queries: Array) -> Floats:
        """queries [n, dim] times the transposed page."""
        return self._product("scores", keys, readable(queries, "queries"), keys.tokens)

    def mix(self, values: PackedPage, weights: Array) -> Floats:
        """weights [n, tokens] times the page."""
        return self._product("mix", values, readable(weights, "weights"), values.dim)

    def _product(self, name: str, page: PackedPage, left: _core.Buffer, columns: int) -> Floats:
        out = np.empty([*left.shape[:1], columns], np.float32)
        with self._lock:
            getattr(self._core, name)(page._core, left, writable(out, "out"))
        return out
