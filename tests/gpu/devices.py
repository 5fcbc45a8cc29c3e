"""Models on the device of a test, and the uses of CUDA that a CPU leaves out."""

from contextlib import contextmanager

import pytest
import torch

from tests.models import pair
from tests.support import needs_native

CPU = pytest.param("cpu", marks=needs_native)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
SECOND_CUDA = pytest.param("cuda:1", marks=[pytest.mark.gpu, pytest.mark.two_gpus])


def pair_on(device, name, overrides=None, **options):
    """A model that captures its steps, which is the default only on a card, and its stock twin on the CPU."""
    model, stock = pair(name, overrides, compile=True if device.type == "cpu" else None, **options)
    return model.to(device), stock


def backend_of(device):
    return "triton" if device.type == "cuda" else "native"


@contextmanager
def another_stream(device):
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        yield


@contextmanager
def no_synchronising(device):
    """In the block, an op that waits for the device raises. A wait for an event passes."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
