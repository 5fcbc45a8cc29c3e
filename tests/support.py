"""Marks for what a machine may lack."""

import pytest
import torch

from fastdecode.ops.registry import why_unavailable


def _needs(backend):
    reason = why_unavailable(backend, torch.device("cpu"))
    return pytest.mark.skipif(reason is not None, reason=str(reason))


needs_native = _needs("native")
NATIVE = pytest.param("native", marks=needs_native)
TRITON = pytest.param("triton", marks=_needs("triton"))
