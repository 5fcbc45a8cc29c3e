"""Marks for what a machine may lack."""

import pytest
import torch
from huggingface_hub import hf_hub_download

from fastdecode.ops.registry import why_unavailable


def _needs(backend):
    reason = why_unavailable(backend, torch.device("cpu"))
    return pytest.mark.skipif(reason is not None, reason=str(reason))


needs_native = _needs("native")
NATIVE = pytest.param("native", marks=needs_native)
TRITON = pytest.param("triton", marks=_needs("triton"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def smollm2():
    """The name of a small trained model, downloaded. Offline, the test is skipped."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        for file in ("config.json", "model.safetensors", "tokenizer.json"):
            hf_hub_download(name, file)
    except OSError as error:
        pytest.skip(f"can't download {name}: {error}")
    return name
