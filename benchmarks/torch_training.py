"""A plain PyTorch training loop on the same data and weights as one of our workflows."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.torch_twin import Twin, to_torch
from veles_lite.testing import assert_close
from veles_lite.units import AdamW, Training
from veles_lite.workflows.fashion_vae import Latent

MODES = ("default", "channels_last", "compile")
GRAPH_MODES = tuple(f"{mode}+graph" for mode in MODES)
"""For a GPU: the whole step, with its optimizer, is replayed as a CUDA graph."""


def captured(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """The step as a CUDA graph. A rehearsal on the CPU gets the step itself."""
    if device.type != "cuda":
        return step
    graph, aside = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    aside.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(aside):  # compiling, cuDNN's search and the optimizer's state can't be captured
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(aside)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


class TorchTraining:
    """`mode` is one of MODES or GRAPH_MODES. "compile" is torch.compile on top of channels_last."""

    def __init__(self, training: Training, mode: str, device: str = "cpu", *, autocast: bool = False) -> None:
        (x, y), (mode, graphed, _) = training.data.train, mode.partition("+graph")
        self.graphed, self.autocast, self._replay = bool(graphed), autocast, None
        self.device, self.batch_size = torch.device(device), training.batch_size
        self.twin = Twin(training.layers, channels_last=mode != "default").to(device)
        self.x = to_torch(x).to(device)
        if mode != "default" and x.ndim == 4:
            self.x = self.x.contiguous(memory_format=torch.channels_last)
        self.y = None if y is None else torch.tensor(y, device=device).long()
        loss = partial(self.twin.loss, training.loss)
        self.loss = torch.compile(loss) if mode == "compile" else loss
        kind = torch.optim.AdamW if isinstance(training.optimizer, AdamW) else torch.optim.Adam
        capturable = self.graphed and self.device.type == "cuda"
        self.optimizer = kind(self.twin.parameters(), training.optimizer.rate_at(0), fused=True, capturable=capturable)

    def check_same_loss(self, training: Training, tolerance: float = 1e-4) -> None:
        """Before either has trained, both must give the same loss on the first batch."""
        ours = training.evaluate(training.data.train.take(slice(self.batch_size))).loss
        assert_close(ours, self.first_batch_loss(), "our loss beside PyTorch's", tolerance)

    def check_same_training(self, training: Training, tolerance: float = 1e-3) -> None:
        """Both must also give the same mean loss over an epoch in order, unless they draw noise of their own."""
        self.check_same_loss(training)
        if not any(isinstance(layer, Latent) for layer in training.layers):
            training.loader.shuffle = False
            training.run()
            ours = training.decision.history[-1]["train_loss"]
            assert_close(ours, self.mean_loss_in_order(), "our training loss beside PyTorch's", tolerance)

    def warm_up(self) -> None:
        """Compiles what a step needs."""
        aside = torch.cuda.stream(torch.cuda.Stream()) if self.device.type == "cuda" else nullcontext()
        self._synchronize()
        with aside:  # autograd would tie the weights to the default stream, which no graph can capture
            self._step(torch.arange(self.batch_size, device=self.device))
        self._synchronize()

    def first_batch_loss(self) -> float:
        """In evaluation."""
        batch = self.x[: self.batch_size]
        self.twin.eval()
        loss = self.loss(batch, batch if self.y is None else self.y[: self.batch_size])
        self.twin.train()
        return loss.item()

    def mean_loss_in_order(self) -> float:
        """Train for an epoch without shuffling."""
        batches = torch.arange(len(self.x), device=self.device).split(self.batch_size)
        return statistics.mean(self._step(rows).item() for rows in batches)

    def step_seconds(self) -> float:
        """Train for an epoch."""
        if self.graphed and self._replay is None:
            self._rows = torch.arange(self.batch_size, device=self.device)
            self._replay = captured(partial(self._step, self._rows), self.device)
        self._synchronize()
        start = time.perf_counter()
        batches = torch.randperm(len(self.x), device=self.device).split(self.batch_size)
        for rows in batches:
            if self._replay is None:
                self._step(rows)
            else:
                self._rows.copy_(rows)
                self._replay()
        self._synchronize()
        return (time.perf_counter() - start) / len(batches)

    def _step(self, rows: torch.Tensor) -> torch.Tensor:
        batch = self.x[rows]
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if self.autocast else nullcontext():
            loss = self.loss(batch, batch if self.y is None else self.y[rows])
        loss.backward()
        self.optimizer.step()
        return loss

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
