"""One attention layer's quantized keys and values."""

import os
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core
from ._buffers import Array, Floats, Path, raw, readable, writable
from ._keywords import KvOptions
from ._options import encoded

if TYPE_CHECKING:
    from typing_extensions import Unpack


class KvCache:
    """One attention layer's quantized keys and values. docs/kv-cache.md says more of the options.

    key_bits, value_bits: 1 to 8, by default 4.
    value_dim: The width of the values, if it is not head_dim.
    page_tokens: How many tokens are quantized together.
    sink_tokens: How many of the first are never quantized.
    draft_tokens: How many of the last can be taken back without loss.
    open_dtype: The type of the tokens that are not quantized.
    window_tokens: A query sees only so many tokens, and the sinks. 0 is no window.
    soft_cap: Scores become c tanh(score / c). 0 is no cap.
    faint_share: At most this share of a query's weight gets a page's mean for its values.
    threads, isa: As for `Optimizer`.
    """

    def __init__(self, *, kv_heads: int, head_dim: int, **options: "Unpack[KvOptions]") -> None:
        sides = {"kv_heads": kv_heads, "head_dim": head_dim}
        self._options = {**sides, **options}
        self._core, self._lock = _core.KvCache(encoded(self._options)), threading.RLock()
        self._sides: tuple[int, int, int] = kv_heads, head_dim, options.get("value_dim") or head_dim

    def fork(self) -> "KvCache":
        """A cache that shares the closed pages, and may run on another thread."""
        twin = KvCache.__new__(KvCache)
        twin._core, twin._lock = self._call("fork"), threading.RLock()
        twin._sides, twin._options = self._sides, self._options
        return twin

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            stored = bytes(self._call("saved_bytes"))
            self._call("save_bytes", raw(stored))
        return {"options": self._options, "stored": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KvCache.__init__(self, **state["options"])
        self._call("load_bytes", raw(state["stored"]))

    def append(self, keys: Array, values: Array) -> None:
        """Both are [kv_heads, tokens, dim]."""
        self._call("append", readable(keys, "keys"), readable(values, "values"))

    def observe(self, queries: Array) -> None:
        """Keys that are quantized later get their errors where such queries do not look."""
        self._call("observe", readable(queries, "queries"))

    def extend(self, queries: Array, keys: Array, values: Array, scale: float) -> Floats:
        """Observes, appends and attends, as if the new tokens had come one at a time."""
        return self._attend(queries, scale, keys, values)[0]

    def attend(self, queries: Array, scale: float) -> Floats:
        """For [query_heads, dim] of the last token, or [query_heads, n, dim] of the last n."""
        return self._attend(queries, scale)[0]

    def attend_part(
        self, queries: Array, scale: float, first_token: int, token_count: int
    ) -> tuple[Floats, Floats]:
        """The same within a range of tokens, and each query's log-sum-exp, by which parts merge."""
        return self._attend(queries, scale, part=(first_token, first_token + token_count))

    def extend_within(
        self, queries: Array, keys: Array, values: Array, scale: float, ranges: Array
    ) -> tuple[Floats, Floats]:
        """`extend` under a mask, with the log-sum-exps. `ranges` has each token's (first, end)."""
        return self._attend(queries, scale, keys, values, ranges=ranges)

    def attend_within(self, queries: Array, scale: float, ranges: Array) -> tuple[Floats, Floats]:
        """The same for tokens that need not be in this cache, and see all of their ranges."""
        return self._attend(queries, scale, ranges=ranges, is_causal=False)

    def erase(self, first: int, end: int) -> None:
        """Removes those tokens, which follow the sinks. Later ones move down."""
        self._call("erase", first, end)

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
        return int(self._call("tokens"))

    @property
    def bytes(self) -> int:
        """What the tokens occupy."""
        return int(self._call("bytes"))

    @property
    def allocated_bytes(self) -> int:
        """All that the cache holds on the heap."""
        return int(self._call("allocated_bytes"))

    def _call(self, name: str, *arguments: object) -> Any:
        with self._lock:
            return getattr(self._core, name)(*arguments)

    def _attend(
        self,
        queries: Array,
        scale: float,
        *tokens: Array,
        part: tuple[int, int] | None = None,
        ranges: Array = None,
        is_causal: bool = True,
    ) -> tuple[Floats, Floats]:
        buffer = readable(queries, "queries")
        out = np.empty([*buffer.shape[:-1], self._sides[2]], np.float32)
        sums = np.empty(buffer.shape[:-1], np.float32)
        if ranges is not None:
            ranges = np.asarray(ranges)
            if ranges.dtype.kind not in "iu" or ranges.shape[1:] != (2,):
                raise ValueError("ranges: they must be a pair of whole numbers for each token")
            ranges = readable(np.ascontiguousarray(ranges, np.int64), "ranges")
        outputs = writable(out, "out"), writable(sums, "log_sum_exp")
        new = list(map(readable, tokens, ("keys", "values")))
        self._call("attend", buffer, scale, *outputs, new, part, ranges, is_causal)
        return out, sums
