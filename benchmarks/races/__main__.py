"""Times veles-lite against the fastest installed peer, and prints the worst gap to a target first."""

import argparse
import os
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.races.isolation import all_races, run_each
from benchmarks.races.page import conditions, write_page
from benchmarks.races.race import Options, Race
from benchmarks.races.report import line, report

_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "ORT_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}


def chosen(races: Mapping[str, Race], filters: Sequence[str], long: bool = False) -> list[str]:
    """A filter is a race's whole name, a kind, or else any part of names, with wildcards."""
    kinds = {name.partition("/")[0] for name in races}
    patterns = [text if text in races else f"{text}/*" if text in kinds else f"*{text}*" for text in filters or [""]]
    matching = (name for name in races if any(fnmatchcase(name, pattern) for pattern in patterns))
    return [name for name in matching if long or name in filters or not races[name].long]


def _arguments() -> argparse.Namespace:
    def folder(text: str) -> Path:
        if not Path(text, "veles_lite").is_dir():
            raise argparse.ArgumentTypeError(f"{text} holds no veles_lite")
        return Path(text).resolve()

    parser = argparse.ArgumentParser("python -m benchmarks.races", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", metavar="FILTER", help="a kind, or a part of names, as in calls/one or 'starts/*/cold'")
    add("--list", action="store_true", help="only name the races")
    add("--seed", type=int, default=secrets.randbelow(10**6), help="draws the sizes and nets; by default a fresh one")
    add("--turns", type=int, help="so many for each race; by default 7, and fewer for long work")
    add("--long", action="store_true", help="also those that take minutes, which otherwise need their whole names")
    add("--peers", type=lambda text: text.lower().split(","), default=(), help="only these, as in onnxruntime,jax")
    add("--torch-compile", action="store_true", help="also try torch.compile, which takes up to a minute for each net")
    add("--checkout", type=folder, default=Options.checkout, help="race the veles_lite in this folder")
    add("--older", type=folder, help="cold starts must take half the time of the veles_lite in this folder")
    add("--page", type=Path, help="also write the results into docs/performance.md, and its chart beside it")
    return parser.parse_intermixed_args()


def main() -> int:
    given = _arguments()
    options = Options(given.seed, given.turns, given.peers, given.torch_compile, given.checkout, given.older)
    os.environ.update(_ENVIRONMENT)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if not (names := chosen(all_races(options), given.filters, given.long)):
        sys.exit("No race has such a name. --list names them all.")
    if given.list:
        print(*names, sep="\n")
        return 0
    print(heading := conditions(options), end="\n\n", flush=True)
    results, start = [], time.perf_counter()
    for result in run_each(names, options, preload=len(names) > 4):
        results.append(result)
        print(f"{len(results)}/{len(names)} at {time.perf_counter() - start:.0f} s: {line(result)}", file=sys.stderr)
    print(report(results))
    if given.page:
        write_page(given.page, heading, results)
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
