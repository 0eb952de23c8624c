"""The engine's own cost: long chains of units that do nothing but pass a linked value on."""

import statistics
import time

from veles_lite import Unit, Workflow


def chain(length: int) -> Workflow:
    flow = Workflow()
    last = flow.start_point
    last.value = 1
    for _ in range(length):
        last = Unit().link_from(last).link_attrs(last, "value")
    flow.end_point.link_from(last)
    return flow


def main() -> None:
    for length in (1_000, 10_000, 100_000):
        flow, start = chain(length), time.perf_counter()
        flow.initialize("numpy")
        initializing, runs = time.perf_counter() - start, []
        for _ in range(9):
            start = time.perf_counter()
            flow.run()
            runs.append(time.perf_counter() - start)
        per_firing = 1e6 * statistics.median(runs) / length
        print(f"{length:7,} units: initialize {initializing:.2f} s, run {per_firing:.2f} µs per firing")


if __name__ == "__main__":
    main()
