"""The embedding lookup."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check
from fastdecode.ops.registry import runs_natively


def embed(ids: Tensor, weight: Tensor, backend: str) -> Tensor:
    """Rows of `weight`, in fp32, for `ids` (batch, T). Those are clamped, since a finished row may hold any id."""
    if not runs_natively(backend):
        return F.embedding(ids.clamp(0, weight.shape[0] - 1), weight).float()
    check = Check("embed", ids, backend)
    check.tensor("ids", ids, ("batch", "T"), (torch.int64,), "any")
    check.tensor("weight", weight, ("vocabulary", "width"))
    return native.call("embed", native.empty((*ids.shape, weight.shape[1])), [ids, weight])
