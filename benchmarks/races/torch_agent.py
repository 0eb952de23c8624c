"""The `cartpole` workflow's agent in PyTorch."""

import numpy as np
import torch
from torch import nn

from veles_lite.units import Sequential
from veles_lite.workflows.cartpole import DISCOUNT, Agent


def twin_of(net: Sequential) -> nn.Sequential:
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
    def __init__(self, agent: Agent, rate: float) -> None:
        self.net, self.older = twin_of(agent.net), twin_of(agent.older)
        self.optimizer = torch.optim.Adam(self.net.parameters(), rate, fused=True)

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
