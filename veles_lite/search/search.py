"""Searching for a workflow's best settings."""

import inspect
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from veles_lite import settings
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, VelesError, extra
from veles_lite.search.space import Range, Space, Trial
from veles_lite.units.parallel.launcher import world

# So many failures, with no other outcome, point to a mistake that no setting fixes.
_HOPELESS = 10


def search(
    workflow: Callable[..., Any],
    space: Space,
    out: str | Path,
    *,
    trials: int = 30,
    device: Device | str = "auto",
    seed: int = 0,
    sampler: Literal["tpe", "genetic"] = "tpe",
    prune: bool = True,
    keep: int = 5,
    on_trial: Callable[[Trial], object] | None = None,
) -> list[Trial]:
    """Train `workflow(**settings)` for settings from `space`, until the study in `out` has so many `trials`,
    or has tried all there are.

    It returns the trials that have ended: first the finished ones, from the best validation score on. The first `keep`
    keep their snapshots, or more if the study was once told so. `space` has a `Range` or a list of choices for each
    parameter. `sampler` is "tpe" or "genetic". With `prune`, a trial that lags behind the others ends early. `on_trial`
    gets each one as it ends.

    Examples:
        >>> def workflow(rate):
        ...     data = load_dataset("digits")
        ...     return Training(data, [FullyConnected(10)], SoftmaxCrossEntropy(), SGD(rate), epochs=1)
        >>> search(workflow, {"rate": [0.001, 0.5]}, "study")[0].settings
        {'rate': 0.5}
    """
    _check(workflow, space)
    trials, keep, seed = (
        settings.integer("trials", trials),
        settings.integer("keep", keep),
        settings.integer("seed", seed, 0),
    )
    genetic = settings.choice("sampler", sampler, ("tpe", "genetic")) == "genetic"
    with _quiet_optuna():
        from veles_lite.search.study import Study
        from veles_lite.search.trials import run_trial

        opened = world().as_device(device)
        study = Study(Path(out).expanduser(), space, genetic=genetic, prune=prune, seed=seed)
        file, parameters = Path(inspect.getfile(_innermost(workflow))), inspect.signature(workflow).parameters.values()
        defaults = {p.name: repr(p.default) for p in parameters if isinstance(p.default, int | float | str | tuple)}
        study.open(file.name, defaults, f"{zlib.crc32(file.read_bytes()):08x}" if file.is_file() else "", keep)
        while True:
            with study.next_trial(trials) as trial:
                ended = trial and run_trial(study, trial, workflow, opened, seed)
            if not ended:
                world().gathered(None)  # other ranks may still be training
            standings = study.standings()
            if ended and on_trial:
                on_trial(ended)
            failures = [one for one in standings if one.outcome == "failed"]
            if failures and failures == standings and (not ended or len(failures) >= _HOPELESS):
                study.forget()
                raise VelesError(f"Every trial has failed. The last: {failures[-1].cause}")
            if not ended:
                return standings


def _check(workflow: Callable[..., Any], space: Space) -> None:
    try:
        inspect.signature(workflow).bind(**space)
    except TypeError as error:
        raise BadFormatError(f"The space doesn't fit the workflow function: {error}.") from None
    for name, ways in space.items():
        if not isinstance(ways, Range) and not (isinstance(ways, list) and ways):
            raise BadFormatError(f"{name} needs a Range or a list of choices, not {ways!r}. A list of one fixes it.")
    if not any(isinstance(ways, Range) or len(ways) > 1 for ways in space.values()):
        raise BadFormatError("There is nothing to search. Give a setting a range or several choices.")


def _innermost(function: Any) -> Any:
    return _innermost(function.func) if hasattr(function, "func") else inspect.unwrap(function)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    logging = extra("optuna", "search").logging
    level = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(level)
