"""The parity steps of gpu_check.py. The report is written before each case, and a new process goes on from it.

A process ends at the first error of its device, since CUDA's context is unusable after an illegal address.
"""

import argparse
import json
import logging.handlers
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from veles_lite import Device, DeviceError, VelesError, ops
from veles_lite import units as u
from veles_lite.files import replace_file
from veles_lite.parity.cases import CASES
from veles_lite.parity.precisions import ROUNDED_CASES
from veles_lite.selection import open_to_test
from veles_lite.testing import MismatchError, assert_close

Check = Callable[[Device], float]
ROUNDINGS = {"tf32": 2**-11, "bfloat16": 2**-8}
ATTENTIONS = {"causal attention": (16, True, None), "attention over unequal lengths": (10, False, [37, 5])}


class Attending(u.Layer):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, x: ops.Value) -> ops.Value:
        q, k, v = (part.reshape(*x.shape[:2], 2, -1).swapaxes(1, 2) for part in ops.split(x, 3, axis=-1))
        return ops.attention(q, k, v, causal=self.causal).swapaxes(1, 2).reshape(*x.shape[:2], -1)


def network(layers: list[u.Layer], precision: str) -> u.Sequential:
    made = u.Sequential(*layers)
    made.precision = precision
    return made


def check_attention(name: str, precision: str, device: Device) -> float:
    """Tensor cores round the attention weights too, which numpy doesn't."""
    (head_dim, causal, lengths), rng = ATTENTIONS[name], np.random.default_rng(0)
    x, dy = (rng.standard_normal((2, 37, parts * head_dim), np.float32) for parts in (6, 2))
    x = x if lengths is None else u.Sequences(x, lengths)
    ours, exact = network([Attending(causal)], precision), network([Attending(causal)], "float32")
    pairs = [(ours(x, device), exact(x, "numpy")), (ours.backward(dy), exact.backward(dy))]
    return max(assert_close(*map(np.asarray, pair), tolerance=4 * ROUNDINGS[precision]) for pair in pairs)


def checks_for(device: Device, part: bool) -> dict[str, Check]:
    """With `part`, one case of each unit. Those for tensor cores come first, since they are the least tried."""
    checks: dict[str, Check] = {}
    for precision in sorted(ROUNDINGS.keys() & device.target.dot_types):
        checks |= {
            f"Tensor cores, {precision} {name}": partial(check_attention, name, precision) for name in ATTENTIONS
        }
    cases = {case.unit: case for case in reversed(CASES)}.values() if part else CASES
    cases = [*ROUNDED_CASES, *(case for case in cases if all(case is not own for own in ROUNDED_CASES))]
    return checks | {f"{number}. {case}": case.check for number, case in enumerate(cases, start=1)}


def run_checks(checks: dict[str, Check], device: Device, result: Path) -> dict[str, object]:
    fresh = {"device": str(device), "cases": len(checks), "begun": 0, "running": None, "errors": {}, "failures": []}
    report = json.loads(result.read_text()) if result.exists() else fresh
    warnings = logging.handlers.BufferingHandler(10**6)
    logging.getLogger("veles_lite.run").addHandler(warnings)
    for name, check in [*checks.items()][report["begun"] :]:
        report |= {"begun": report["begun"] + 1, "running": name}
        replace_file(result, json.dumps(report).encode())
        try:
            report["errors"][name] = check(device)
        except VelesError as error:
            report["failures"].append(f"{name}: {error}")
            if not isinstance(error, MismatchError):
                break
        finally:
            # After a failed proof the plain kernel runs, and so the case itself passes.
            texts = [record.getMessage() for record in warnings.buffer]
            report["failures"] += [f"{name}: {text}" for text in texts if "for tensor cores" in text]
            warnings.flush()
    return report | {"running": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("device")
    parser.add_argument("--part", action="store_true")
    parser.add_argument(
        "--share", nargs=2, type=int, default=(0, 1), help="take the cases from this one on, so far apart"
    )
    options = parser.parse_args()
    try:
        device = open_to_test(options.device)  # a failed selftest would hide which cases fail
    except DeviceError as error:
        sys.exit(str(error))
    device.tuning = None
    first, step = options.share
    report = run_checks(dict([*checks_for(device, options.part).items()][first::step]), device, options.result)
    replace_file(options.result, json.dumps(report).encode())


if __name__ == "__main__":
    main()
