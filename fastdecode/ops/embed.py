"""The embedding lookup."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check, wide
from fastdecode.ops.registry import register, takes, triton_kernels
from fastdecode.quantization.weight import Weight

MOST_ALIASES = 4


@dataclass(kw_only=True)
class EmbedCall:
    """Rows of `weight`, in fp32, for `ids` (batch, T). Those are clamped, since a finished row may hold any id.

    If `first` isn't negative, `weight` holds the vocabulary's rows from there on, and all other ids give zeros.
    The ids in `aliases` all stand for the first of them.
    """

    ids: Tensor
    weight: Weight
    first: int = -1
    aliases: Sequence[int] = ()
    backend: str


def resolved(ids: Tensor, aliases: Sequence[int]) -> Tensor:
    """`ids` with each alias replaced by the first one."""
    for alias in aliases[1:]:
        ids = ids.masked_fill(ids == alias, aliases[0])
    return ids


def reference(call: EmbedCall) -> Tensor:
    wanted = resolved(call.ids, call.aliases) - max(0, call.first)
    held = wanted.clamp(0, call.weight.outputs - 1)
    rows = wide(call.weight.dequantize(held)).contiguous()
    return rows if call.first < 0 else rows.where((held == wanted)[..., None], 0)


@register(fake=lambda ids, weight: ids.new_empty((*ids.shape, weight.inputs), dtype=torch.float32))
@takes(EmbedCall)
def embed(call: EmbedCall) -> Tensor:
    check = Check("embed", call.ids, call.backend)
    check.tensor("ids", call.ids, ("batch", "T"), (torch.int64,), "any")
    check.weight("weight", call.weight, outputs=None, inputs=None, orders=0)
    check.that(len(call.aliases) <= MOST_ALIASES, f"expected at most {MOST_ALIASES} aliases, got {len(call.aliases)}")
    if call.backend == "native":
        result = native.empty((*call.ids.shape, call.weight.inputs))
        scalars = [call.weight.format.packing_number, call.first, len(call.aliases), *call.aliases]
        return native.call("embed", result, [call.ids, *call.weight.tensors], scalars)
    return triton_kernels("embed").embed(call) if call.backend == "triton" else reference(call)
