"""A step on other drivers and cores. Here the peer is veles-lite itself."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.races import steps
from benchmarks.races.race import Draw, Lineup, Peer, Target, Timed, UnavailableError, race, require
from benchmarks.races.training_nets import drawn
from veles_lite import DeviceError, open_device

_EPOCHS = """
import statistics, sys
from benchmarks.races import steps
from benchmarks.races.race import Draw, Options
from benchmarks.races.training_nets import drawn
from veles_lite.benchmark import step_seconds

training = steps.initialized(drawn(Draw(Options(int(sys.argv[1])), ""), sys.argv[2])[0])
loss = steps.ours(training).answer()
seconds = statistics.median(step_seconds(training) for _ in range(int(sys.argv[3])))
if training.ranks.leads:
    print(loss, seconds)
"""


@race(net=["mlp", "cnn"], long=["cnn"])
def opencl_driver(draw: Draw, net: str) -> Lineup:
    """Both run the same kernel files."""
    try:
        driver = open_device("opencl:cpu")
    except DeviceError as error:
        raise UnavailableError(str(error)) from error
    spec, job = drawn(draw, net)
    rival = Peer("our OpenCL backend", "", lambda: [steps.ours(steps.initialized(spec, driver), driver.driver)])
    return Lineup(job, steps.ours(steps.initialized(spec)), [rival], tolerance=2e-3)


def _process(draw: Draw, net: str, epochs: int, *launcher: object) -> Timed:
    paths = os.pathsep.join(map(str, [draw.options.checkout, Path(__file__).parents[3]]))
    command = map(str, [*launcher, sys.executable, "-c", _EPOCHS, draw.options.seed, net, epochs])
    loss, seconds = subprocess.check_output([*command], env=os.environ | {"PYTHONPATH": paths}).split()
    return Timed(float(loss), float(seconds))


@race(Target(1.8), net=["resnet"])
def two_ranks(draw: Draw, net: str) -> Lineup:
    require("mpi4py")
    if not (mpiexec := shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")):
        raise UnavailableError("It needs the program mpiexec.")

    def on(ranks: int) -> Timed:
        return _process(draw, net, 4, mpiexec, "-bind-to", "hwthread", "-n", ranks)

    one_rank = Peer("one rank", "", lambda: [partial(on, 1)])
    return Lineup(drawn(draw, net)[1], partial(on, 2), [one_rank], tolerance=0.05)  # a batch norm sees only its rank


@race(Target(0.5), net=["lenet", "cnn"], long=["cnn"])
def two_runs_at_once(draw: Draw, net: str) -> Lineup:
    """Each starts a thread for every core."""
    run = partial(_process, draw, net, 60)

    def slower_of_two() -> Timed:
        with ThreadPoolExecutor(2) as both:
            return max([*both.map(lambda _: run(), range(2))], key=lambda result: result.seconds)

    return Lineup(drawn(draw, net)[1], slower_of_two, [Peer("one run alone", "", lambda: [run])])
