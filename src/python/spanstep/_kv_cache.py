"""One attention layer's quantized keys and values."""

import os
from typing import Any

import numpy as np

from . import _core
from ._buffers import Array, Floats, Object, Path, readable, writable
from ._options import encoded


class KvCache(Object):
    """The other options are those of docs/kv-cache.md, such as key_bits and window_tokens."""

    def __init__(self, *, kv_heads: int, head_dim: int, **options: Any) -> None:
        sides = {"kv_heads": kv_heads, "head_dim": head_dim}
        super().__init__("kv", *_core.kv_create(encoded(sides | options)))
        self._sides: tuple[int, int, int] = kv_heads, head_dim, options.get("value_dim") or head_dim

    def fork(self) -> "KvCache":
        """A cache that shares the closed pages, and may run on another thread."""
        twin = KvCache.__new__(KvCache)
        Object.__init__(twin, "kv", *self._call("fork"))
        twin._sides = self._sides
        return twin

    def append(self, keys: Array, values: Array) -> None:
        """Both are [kv_heads, tokens, dim]."""
        self._call("append", readable(keys, "keys"), readable(values, "values"))

    def observe(self, queries: Array) -> None:
        """Keys that are quantized later get their errors where such queries do not look."""
        self._call("observe", readable(queries, "queries"))

    def extend(self, queries: Array, keys: Array, values: Array, scale: float) -> Floats:
        """Observes, appends and attends, as if the new tokens had come one at a time."""
        buffer = readable(queries, "queries")
        out = np.empty([*buffer.shape[:-1], self._sides[2]], np.float32)
        tokens = readable(keys, "keys"), readable(values, "values")
        self._call("extend", buffer, *tokens, scale, writable(out, "out"))
        return out

    def attend(self, queries: Array, scale: float) -> Floats:
        """For [query_heads, dim] of the last token, or [query_heads, n, dim] of the last n."""
        buffer = readable(queries, "queries")
        out = np.empty([*buffer.shape[:-1], self._sides[2]], np.float32)
        self._call("attend", buffer, scale, writable(out, "out"))
        return out

    def attend_part(
        self, queries: Array, scale: float, first_token: int, token_count: int
    ) -> tuple[Floats, Floats]:
        """The same within a range of tokens, and each query's log-sum-exp, by which parts merge."""
        buffer = readable(queries, "queries")
        out = np.empty([*buffer.shape[:-1], self._sides[2]], np.float32)
        sums = np.empty(buffer.shape[:-1], np.float32)
        outputs = writable(out, "out"), writable(sums, "log_sum_exp")
        self._call("attend_part", buffer, scale, first_token, token_count, *outputs)
        return out, sums

    def read(self, first_token: int, count: int) -> tuple[Floats, Floats]:
        """Decodes keys and values."""
        keys, values = (
            np.empty((self._sides[0], count, dim), np.float32) for dim in self._sides[1:]
        )
        self._call("read", first_token, writable(keys, "keys"), writable(values, "values"))
        return keys, values

    def truncate(self, tokens: int) -> None:
        """Keeps the first tokens."""
        self._call("truncate", tokens)

    def save(self, path: Path) -> None:
        """Replaces the file in one go."""
        self._call("save", os.fsencode(path))

    def load(self, path: Path) -> None:
        """Replaces the tokens by those of a cache with the same options."""
        self._call("load", os.fsencode(path))

    @property
    def tokens(self) -> int:
        """How many have been appended and kept."""
        return int(self._call("tokens")[0])

    @property
    def bytes(self) -> int:
        """What the tokens occupy."""
        return int(self._call("bytes")[0])

    @property
    def allocated_bytes(self) -> int:
        """All that the cache holds on the heap."""
        return int(self._call("allocated_bytes")[0])
