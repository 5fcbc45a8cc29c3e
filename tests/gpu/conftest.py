"""Each test here runs on a card, and also on a CPU, with the native kernels inside a stand-in for CUDA graphs."""

import pytest
import torch

from fastdecode.engine import runner
from tests.gpu.devices import CPU, CUDA
from tests.rehearsal.batching import as_on_a_gpu


@pytest.fixture(params=[CPU, CUDA])
def device(request, monkeypatch):
    device = torch.device(request.param)
    if device.type == "cuda":
        yield device
        return
    pytest.importorskip("triton")
    monkeypatch.setitem(runner.PREFILL_TOKENS, "cpu", runner.PREFILL_TOKENS["cuda"][:1])
    with as_on_a_gpu():
        yield device
