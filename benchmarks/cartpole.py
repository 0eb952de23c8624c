"""Times the `cartpole` workflow's acting and learning beside an eager PyTorch twin, in turns, on an idle machine."""

import argparse
import statistics
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.turns import in_turns, seconds
from veles_lite import open_device
from veles_lite.workflows.cartpole import BATCH_SIZE, DISCOUNT, Agent

RATE = 1e-3


def twin_of(net) -> nn.Sequential:
    """With the same weights."""
    modules = []
    for layer in net.layers:
        if not layer.parameters():
            modules.append(nn.ReLU())
            continue
        weights, bias = (torch.tensor(tensor.read()) for tensor in layer.parameters())
        modules.append(nn.Linear(*weights.shape))
        modules[-1].load_state_dict({"weight": weights.T, "bias": bias})
    return nn.Sequential(*modules)


class TorchAgent:
    def __init__(self, agent: Agent) -> None:
        self.net, self.older = twin_of(agent.net), twin_of(agent.older)
        self.optimizer = torch.optim.Adam(self.net.parameters(), RATE, fused=True)

    def act(self, state: np.ndarray) -> torch.Tensor:
        with torch.inference_mode():
            return self.net(torch.from_numpy(state)).argmax()

    def learn(self, *batch: np.ndarray) -> torch.Tensor:
        states, actions, later, standing = map(torch.from_numpy, batch)
        with torch.no_grad():
            best = self.net(later).argmax(1, keepdim=True)
            target = 1 + DISCOUNT * standing * self.older(later).gather(1, best)[:, 0]
        loss = nn.functional.mse_loss(self.net(states).gather(1, actions.long()[:, None])[:, 0], target)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def on_threads(count: int, work, repeats: int) -> float:
    torch.set_num_threads(count)
    return seconds(work, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--repeats", type=int, default=500)
    options = parser.parse_args()
    random, ours = np.random.default_rng(0), Agent(0, open_device(options.device))
    states, later = random.standard_normal((2, BATCH_SIZE, 4), np.float32)
    batch = states, random.integers(2, size=BATCH_SIZE, dtype=np.int32), later, np.ones(BATCH_SIZE, np.float32)
    ours.learn(*batch)  # at a rate of 0, this only makes the weights
    ours.optimizer.start_over()
    ours.optimizer.rate, theirs = RATE, TorchAgent(ours)
    for _ in range(5):
        np.testing.assert_allclose(float(ours.learn(*batch)), float(theirs.learn(*batch)), rtol=1e-3)
    jobs = {
        "act": lambda agent: int(agent.act(states[0])),
        "learn": lambda agent: float(agent.learn(*batch)),
        "both": lambda agent: (int(agent.act(states[0])), agent.learn(*batch)),
    }
    threads = torch.get_num_threads()
    print(f"{ours.learn.device}; PyTorch {torch.__version__} on the better of 1 and {threads} threads. Medians.\n")
    print("| Job | veles-lite, µs | PyTorch, µs | Ratio |\n|---|---|---|---|")
    for name, job in jobs.items():
        contenders = {"ours": partial(seconds, partial(job, ours), options.repeats)}
        for count in {1, threads}:
            contenders[f"torch on {count}"] = partial(on_threads, count, partial(job, theirs), options.repeats)
        own, *others = map(statistics.median, in_turns(contenders, options.turns).values())
        other = min(others)
        print(f"| {name} | {1e6 * own:.1f} | {1e6 * other:.1f} | {other / own:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
