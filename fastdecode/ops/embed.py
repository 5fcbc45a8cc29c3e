"""The embedding lookup."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check, wide
from fastdecode.ops.packing import PACKINGS, check_packing, check_weight, unpack
from fastdecode.ops.registry import register, triton_kernels


def reference(ids: Tensor, weight: Tensor, packing: str, tables: Sequence[Tensor], width: int) -> Tensor:
    return wide(unpack(weight, packing, tables, width, ids.clamp(0, len(weight) - 1))).contiguous()


def _fake(ids: Tensor, weight: Tensor, packing: str, tables: Sequence[Tensor], width: int, backend: str) -> Tensor:
    return ids.new_empty((*ids.shape, width), dtype=torch.float32)


@register(fake=_fake)
def look_up(ids: Tensor, weight: Tensor, packing: str, tables: Sequence[Tensor], width: int, backend: str) -> Tensor:
    """The op behind `embed`."""
    check = Check("embed", ids, backend)
    check.tensor("ids", ids, ("batch", "T"), (torch.int64,), "any")
    check_packing(check, packing, tables, 1)
    check.that(width > 0, f"the weight's width must be positive, got {width}")
    check_weight(check, "weight", weight, ("vocabulary", width), packing, tables)
    if backend == "native":
        result = native.empty((*ids.shape, width))
        return native.call("embed", result, [ids, weight, *tables], [list(PACKINGS).index(packing)])
    run = triton_kernels("embed").embed if backend == "triton" else reference
    return run(ids, weight, packing, tables, width)


def embed(
    ids: Tensor, weight: Tensor, backend: str, packing: str = "plain", tables: Sequence[Tensor] = (), width: int = 0
) -> Tensor:
    """Rows of `weight`, in fp32, for `ids` (batch, T). Those are clamped, since a finished row may hold any id.

    A packed weight needs its `width`.
    """
    return look_up(ids, weight, packing, list(tables), weight.shape[-1] if packing == "plain" else width, backend)
