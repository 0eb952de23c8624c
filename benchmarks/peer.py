"""A plain PyTorch training loop on the same data and weights as one of our workflows."""

import time
from functools import partial

import torch
from torch_twin import Twin, to_torch

from veles_lite.testing import assert_close
from veles_lite.units import AdamW, Training

MODES = ("default", "channels_last", "compile")


class Peer:
    """`mode` is one of MODES. "compile" is torch.compile on top of channels_last."""

    def __init__(self, training: Training, mode: str, device: str = "cpu") -> None:
        x, y = training.data.train
        self.device, self.batch_size = torch.device(device), training.batch_size
        self.twin = Twin(training.layers, channels_last=mode != "default").to(device)
        self.x = to_torch(x).to(device)
        if mode != "default" and x.ndim == 4:
            self.x = self.x.contiguous(memory_format=torch.channels_last)
        self.y = None if y is None else torch.tensor(y, device=device).long()
        loss = partial(self.twin.loss, training.loss)
        self.loss = torch.compile(loss) if mode == "compile" else loss
        kind = torch.optim.AdamW if isinstance(training.optimizer, AdamW) else torch.optim.Adam
        self.optimizer = kind(self.twin.parameters(), training.optimizer.rate_at(0), fused=True)

    def check_same_loss(self, training: Training, tolerance: float = 1e-4) -> None:
        """Before either has trained, both must give the same loss on the first batch."""
        ours = training.evaluate(training.data.train.take(slice(self.batch_size))).loss
        batch = self.x[: self.batch_size]
        self.twin.eval()
        theirs = self.loss(batch, batch if self.y is None else self.y[: self.batch_size])
        self.twin.train()
        assert_close(ours, theirs.item(), "our loss beside PyTorch's", tolerance)

    def step_seconds(self) -> float:
        """Train for an epoch."""
        self._synchronize()
        start = time.perf_counter()
        batches = torch.randperm(len(self.x), device=self.device).split(self.batch_size)
        for rows in batches:
            batch = self.x[rows]
            self.optimizer.zero_grad()
            self.loss(batch, batch if self.y is None else self.y[rows]).backward()
            self.optimizer.step()
        self._synchronize()
        return (time.perf_counter() - start) / len(batches)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
