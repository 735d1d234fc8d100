"""The lookup-table quantizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core
from ._buffers import Array, Floats, Object, readable, writable
from ._options import encoded


class PackedPage:
    """One quantized [tokens, dim] page. `stored` is its bytes, from which it can be made again."""

    def __init__(self, stored: bytes) -> None:
        data = np.frombuffer(stored, np.uint8)
        self._adopt(*_core.page_create(readable(data, "stored"), data.size))

    def _adopt(self, handle: object) -> None:
        self._handle = handle
        info: tuple[bytes, int, int] = _core.page_describe(handle)[0]
        self.stored, self.tokens, self.dim = info


class Lut(Object):
    """Quantizes [tokens, dim] or [pages, tokens, dim] with fitted tables.

    The options are those of docs/quantizer.md, such as bits, group_size and fit.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__("lut", *_core.lut_create(encoded(options)))

    def quantize(self, values: Array) -> tuple[npt.NDArray[np.uint8], Floats]:
        """The codes and the codebooks, both flat."""
        buffer = readable(values, "values")
        code_count, level_count = self._call("sizes", buffer)
        codes, books = np.empty(code_count, np.uint8), np.empty(level_count, np.float32)
        self._call("quantize", buffer, writable(codes, "codes"), writable(books, "codebooks"))
        return codes, books

    def dequantize(self, codes: Array, codebooks: Array, shape: Sequence[int]) -> Floats:
        """`shape` is that of the values that were quantized."""
        out = np.empty(shape, np.float32)
        given: list[npt.NDArray[Any]] = [
            np.ascontiguousarray(codes).astype(np.uint8, casting="safe", copy=False),
            np.ascontiguousarray(codebooks, np.float32),
        ]
        needed, sizes = self._call("sizes", readable(out, "out")), [array.size for array in given]
        if sizes != needed:
            raise ValueError(
                f"the codes and codebooks have {sizes} entries, but {out.shape} needs {needed}"
            )
        self._call(
            "dequantize", *(readable(array, "codes") for array in given), writable(out, "out")
        )
        return out

    def pack(self, values: Array) -> PackedPage:
        """Quantizes one [tokens, dim] page into its packed form."""
        page = PackedPage.__new__(PackedPage)
        page._adopt(*self._call("pack", readable(values, "values")))
        return page

    def unpack(self, page: PackedPage) -> Floats:
        """Decodes a page, whatever this object's options."""
        out = np.empty((page.tokens, page.dim), np.float32)
        self._call("unpack", page._handle, 0, writable(out, "out"))
        return out

    def scores(self, keys: PackedPage, queries: Array) -> Floats:
        """queries [n, dim] times the transposed page."""
        return self._product("scores", keys, readable(queries, "queries"), keys.tokens)

    def mix(self, values: PackedPage, weights: Array) -> Floats:
        """weights [n, tokens] times the page."""
        return self._product("mix", values, readable(weights, "weights"), values.dim)

    def _product(self, name: str, page: PackedPage, left: _core.Buffer, columns: int) -> Floats:
        out = np.empty([*left.shape[:1], columns], np.float32)
        self._call(name, page._handle, left, writable(out, "out"))
        return out
