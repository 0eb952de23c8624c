import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Each core has a test of its own, so PyTorch gets one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch._dynamo.reset()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def lines(caplog):
    """A function that gives what the backend has said so far."""
    caplog.set_level(logging.WARNING)
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("veles_lite")]
