"""The bundled deep Q-network's two `jit` functions, which a plain loop calls."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Way, peer, race
from veles_lite.workflows.cartpole import Agent

_RATE = 1e-3
Batch = tuple[np.ndarray, ...]
Job = Callable[[Any], object]
"""Takes our agent or its twin."""


@peer("PyTorch", "torch")
def pytorch(agent: Agent, work: Job, answer: Job) -> Iterator[Way]:
    from benchmarks.races.torch_agent import TorchAgent

    for count in peers.THREADS:
        twin = TorchAgent(agent, _RATE)
        yield from peers.on_torch_threads(partial(work, twin), "eager", [count], partial(answer, twin))


def _lineup(job: str, batch: Batch, work: Job, answer: Job) -> Lineup:
    agent = Agent(0, "cpu")
    agent.learn(*batch)  # at a rate of 0, this only makes the weights
    agent.optimizer.start_over()
    agent.optimizer.rate = _RATE
    ours = Way(partial(work, agent), answer=partial(answer, agent))
    return Lineup(job, ours, [pytorch(agent, work, answer)], tolerance=1e-3)


def _batch(draw: Draw, count: int) -> Batch:
    return draw.floats(count, 4), draw.integers(2, count), draw.floats(count, 4), np.ones(count, np.float32)


@race()
def act(draw: Draw) -> Lineup:
    states = 10 * draw.floats(100, 4)

    def actions(agent: Any) -> list[int]:
        return [int(agent.act(state)) for state in states]

    return _lineup("One state", _batch(draw, 2), lambda agent: int(agent.act(states[0])), actions)


@race()
def learn(draw: Draw) -> Lineup:
    batch = _batch(draw, count := draw.near(64))

    def loss(agent: Any) -> float:
        return float(agent.learn(*batch))

    return _lineup(f"{count} states", batch, loss, lambda agent: [loss(agent) for _ in range(5)])
