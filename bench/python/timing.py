"""Side-by-side timing on a noisy machine."""

import statistics
import time
from collections.abc import Callable

Action = Callable[[], object]


def turn(action: Action) -> float:
    """The median of as many runs as fit in a tenth of a second."""
    time.sleep(0.04)  # Until the last one's threads have stopped spinning.
    times: list[float] = []
    while sum(times) < 0.1:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(ours: Action, theirs: Action, rounds: int = 21) -> tuple[float, float, float]:
    """Our seconds, theirs, and theirs over ours: each a median over pairs of turns."""
    ours(), theirs()
    pairs = [(turn(ours), turn(theirs)) for _ in range(rounds)]
    mine, other = map(statistics.median, zip(*pairs, strict=True))
    return mine, other, statistics.median(b / a for a, b in pairs)
