"""The embedding lookup."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check
from fastdecode.ops.packing import PACKINGS, check_packing, check_weight, unpack
from fastdecode.ops.registry import runs_natively


def embed(
    ids: Tensor, weight: Tensor, backend: str, packing: str = "plain", tables: Sequence[Tensor] = (), width: int = 0
) -> Tensor:
    """Rows of `weight`, in fp32, for `ids` (batch, T). Those are clamped, since a finished row may hold any id.

    A packed weight needs its `width`.
    """
    if not runs_natively(backend):
        rows = ids.clamp(0, weight.shape[0] - 1)
        if packing == "plain":
            return F.embedding(rows, weight).float()
        return unpack(weight, packing, tables, width, rows).contiguous()
    check = Check("embed", ids, backend)
    check.tensor("ids", ids, ("batch", "T"), (torch.int64,), "any")
    check_packing(check, packing, tables, 1)
    width = weight.shape[-1] if packing == "plain" else width
    check_weight(check, "weight", weight, ("vocabulary", width), packing, tables)
    result = native.empty((*ids.shape, width))
    return native.call("embed", result, [ids, weight, *tables], [list(PACKINGS).index(packing)])
