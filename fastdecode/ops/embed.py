"""The embedding lookup."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check, wide
from fastdecode.ops.registry import register, triton_kernels
from fastdecode.ops.weights import check_weight
from fastdecode.quantization.weight import Weight

MOST_ALIASES = 4


def resolved(ids: Tensor, aliases: Sequence[int]) -> Tensor:
    for alias in aliases[1:]:
        ids = ids.masked_fill(ids == alias, aliases[0])
    return ids


def reference(*, ids: Tensor, weight: Weight, first: int = -1, aliases: Sequence[int] = ()) -> Tensor:
    wanted = resolved(ids, aliases) - max(0, first)
    rows = wide(weight.dequantize(held := wanted.clamp(0, weight.outputs - 1))).contiguous()
    return rows if first < 0 else rows.where((held == wanted)[..., None], 0)


def _fake(ids: Tensor, weight: Weight) -> Tensor:
    return ids.new_empty((*ids.shape, weight.inputs), dtype=torch.float32)


@register(fake=_fake)
def embed(*, ids: Tensor, weight: Weight, first: int = -1, aliases: Sequence[int] = (), backend: str) -> Tensor:
    """Rows of `weight`, in fp32, for `ids` (batch, T). Those are clamped, since a finished row may hold any id.

    If `first` isn't negative, `weight` holds the vocabulary's rows from there on, and all other ids give zeros.
    The ids in `aliases` all stand for the first of them.
    """
    check = Check("embed", ids, backend)
    check.tensor("ids", ids, ("batch", "T"), (torch.int64,), "any")
    check_weight(check, name="weight", weight=weight, outputs=None, inputs=None, orders=0)
    check.that(len(aliases) <= MOST_ALIASES, f"expected at most {MOST_ALIASES} aliases, got {len(aliases)}")
    if backend == "native":
        result = native.empty((*ids.shape, weight.inputs))
        return native.call(
            "embed",
            result,
            [ids, *weight.tensors],
            scalars=[weight.format.packing_number, first, len(aliases), *aliases],
        )
    run = triton_kernels("embed").embed if backend == "triton" else reference
    return run(ids=ids, weight=weight, first=first, aliases=aliases)
