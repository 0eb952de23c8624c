"""Timing several contenders in turns, so that a machine's drift hits them all alike."""

import statistics
import time
from collections.abc import Callable


def in_turns(contenders: dict[str, Callable[[], float]], turns: int, pause: float = 0.25) -> dict[str, list[float]]:
    """Each contender's times. The first turn warms up, and isn't counted."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, measure in contenders.items():
            time.sleep(pause)  # the last contender's threads spin for a while before they sleep
            times[name].append(measure())
    return {name: seconds[1:] for name, seconds in times.items()}


def seconds(work: Callable[[], object], repeats: int) -> float:
    work()  # wakes the threads
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def milliseconds(times: list[float]) -> str:
    low, median, high = statistics.quantiles(times, n=4)
    return f"{1e3 * median:.2f} ({1e3 * low:.2f} to {1e3 * high:.2f})"
