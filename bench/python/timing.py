"""Side-by-side timing on a noisy machine."""

import math
import time
from collections.abc import Callable

Action = Callable[[], object]


def race(actions: dict[str, Action], rounds: int = 3) -> dict[str, float]:
    """The seconds of each action's fastest run. They take turns, a third of a second at a time."""
    best = dict.fromkeys(actions, math.inf)
    for turn in range(rounds):
        for name, action in actions.items():
            if turn > 0 and best[name] > 5:
                continue  # So slow that noise does not matter.
            time.sleep(0.2)  # Until the last one's OpenMP threads have stopped spinning.
            end = time.perf_counter() + 0.33
            while (start := time.perf_counter()) < end:
                action()
                best[name] = min(best[name], time.perf_counter() - start)
    return best
