"""The results as Markdown tables."""

import math
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.races.race import Target
from benchmarks.races.timing import Result, Times

COLUMNS = "Race", "Job", "veles-lite", "Fastest peer", "Ratio", "Target", "Gap"


def report(results: Sequence[Result]) -> str:
    """Failures, and then the races with the worst gap first, and then each kind's geometric mean."""
    timed = sorted((result for result in results if not result.failure), key=_urgency, reverse=True)
    parts = [f"**FAILED** `{result.name}`: {result.failure}" for result in results if result.failure]
    parts += [
        _table(COLUMNS, map(cells, timed)),
        _table(("Kind", "Races", "Met", "Geometric mean", "Worst"), _kinds(timed)),
    ]
    if missing := sorted({name for result in results for name in result.missing}):
        parts.append(f"Not installed, and so not raced: {', '.join(missing)}.")
    return "\n\n".join(parts)


def cells(result: Result) -> list[str]:
    shown = result.peers[:1]
    if shown and result.target.peer not in (None, shown[0].name):
        shown += [peer for peer in result.peers if peer.name == result.target.peer][:1]
    return [
        f"`{result.name}`",
        result.job,
        _time_and_spread(result.ours),
        "; ".join(
            f"{_time_and_spread(peer)}, {peer.name}" + (f" ({peer.mode})" if peer.mode else "") for peer in shown
        ),
        _ratio(result.ratio),
        _target(result.target),
        _gap(result),
    ]


def duration(seconds: float) -> str:
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e3)) if seconds * pair[1] >= 0.9995), ("µs", 1e6))
    return f"{seconds * scale:.3g} {unit}"


def _meets_target(result: Result) -> bool:
    return result.gap is not None and result.gap <= 1 and not result.fault


def _urgency(result: Result) -> tuple[bool, float]:
    return result.gap is not None and not _meets_target(result), result.gap or 0


def _kinds(results: Sequence[Result]) -> Iterable[list[str]]:
    kinds: dict[str, list[Result]] = {}
    for result in results:
        kinds.setdefault(result.name.partition("/")[0], []).append(result)
    rows = []
    for kind, members in kinds.items():
        ratios = [result.ratio for result in members if result.ratio]
        mean, worst = (statistics.geometric_mean(ratios), min(ratios)) if ratios else (None, None)
        row = [kind, str(len(members)), str(sum(map(_meets_target, members))), _ratio(mean), _ratio(worst)]
        rows.append((mean or math.inf, row))
    return (row for _, row in sorted(rows))


def _gap(result: Result) -> str:
    if result.gap is None:
        return "no peer"
    if _meets_target(result):
        return "met"
    return ", ".join(filter(None, [_ratio(result.gap) if result.gap > 1 else "", result.fault]))


def _target(target: Target) -> str:
    return duration(target.seconds) if target.seconds else f"{target.ratio:.2g}× {target.peer or ''}".strip()


def _time_and_spread(times: Times) -> str:
    """The median, and half the distance between the quartiles."""
    if len(times.seconds) < 3:
        return duration(times.median)
    low, _, high = statistics.quantiles(times.seconds, method="inclusive")
    return f"{duration(times.median)} ±{(high - low) / 2 / times.median:.0%}"


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2g}×" if ratio < 0.1 else f"{ratio:.2f}×"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *lines = (f"| {' | '.join(row)} |" for row in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *lines])
