"""The results as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.races.race import Target
from benchmarks.races.timing import Result, Times

COLUMNS = "Race", "Job", "veles-lite", "Fastest peer", "Ratio", "Target", "Gap"


def report(results: Sequence[Result]) -> str:
    """Failures, and then the races with the worst gap first, and then each kind's geometric mean."""
    timed = sorted((result for result in results if result.ours), key=_urgency, reverse=True)
    parts = [f"**FAILED** `{result.name}`: {result.failure}" for result in results if result.failure]
    parts += [
        _table(COLUMNS, map(_cells, timed)),
        _table(("Kind", "Races", "Targets met", "Geometric mean", "Worst", "Best"), _kinds(timed)),
    ]
    if missing := sorted({name for result in results for name in result.missing}):
        parts.append(f"Not installed, and so not raced: {', '.join(missing)}.")
    parts += [f"Left out `{result.name}`: {result.unavailable}" for result in results if result.unavailable]
    return "\n\n".join(parts)


def line(result: Result) -> str:
    if result.ours:
        return " | ".join(_cells(result))
    return f"`{result.name}` {'FAILED' if result.failure else 'left out'}: {result.failure or result.unavailable}"


def ratios_by_kind(results: Iterable[Result]) -> dict[str, list[float]]:
    kinds: dict[str, list[float]] = {}
    for result in results:
        if result.ratio:
            kinds.setdefault(result.kind, []).append(result.ratio)
    return kinds


def _cells(result: Result) -> list[str]:
    shown = result.peers[:1]
    if shown and result.target.peer not in (None, shown[0].name):
        shown += [peer for peer in result.peers if peer.name == result.target.peer][:1]
    beside = (f"{other.mode} {duration(other.median)}" for other in result.beside)
    return [
        f"`{result.name}`",
        result.job,
        "; ".join([_measured(result.ours), *beside]),
        "; ".join(f"{_measured(peer)}, {peer}" for peer in shown),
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
    for kind, ratios in sorted(ratios_by_kind(results).items(), key=lambda item: statistics.geometric_mean(item[1])):
        met = sum(_meets_target(result) for result in results if result.kind == kind and result.ratio)
        figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        yield [kind, str(len(ratios)), str(met), *map(_ratio, figures)]


def _gap(result: Result) -> str:
    if result.gap is None:
        return "no peer"
    if _meets_target(result):
        return "met"
    return ", ".join(filter(None, [_ratio(result.gap) if result.gap > 1 else "", result.fault]))


def _target(target: Target) -> str:
    return duration(target.seconds) if target.seconds else f"{round(target.ratio, 2):g}× {target.peer or ''}".strip()


def _measured(times: Times) -> str:
    """The median, and half the distance between the quartiles."""
    text = duration(times.median)
    if len(times.seconds) >= 3:
        low, _, high = statistics.quantiles(times.seconds, method="inclusive")
        text += f" ±{(high - low) / 2 / times.median:.0%}"
    return f"{text}, {times.note}" if times.note else text


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2g}×" if ratio < 0.1 else f"{ratio:.2f}×"


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *lines = (f"| {' | '.join(row)} |" for row in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *lines])
