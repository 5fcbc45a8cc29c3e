"""Chooses the codes, scales and offsets of the int8 and int4 packings, from the weights alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.ops.packing import GROUP_COLUMNS, padded_width

_LEVELS = {"int8": 255, "int4": 15}
_REFITS = {"int8": 0, "int4": 6}  # with 256 levels there is nothing to gain
_ELEMENTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 24}  # what stays in a CPU's cache, and what keeps a GPU busy


def _codes(groups: Tensor, scale: Tensor, offset: Tensor, levels: int) -> Tensor:
    return ((groups - offset) / scale.where(scale != 0, 1)).round_().clamp_(0, levels)


def _fit(groups: Tensor, packing: str) -> tuple[Tensor, Tensor]:
    """Start from each group's range, then take turns at rounding and at least squares. Each turn lowers the error."""
    levels = _LEVELS[packing]
    offset, mean = groups.amin(-1, keepdim=True), groups.mean(-1, keepdim=True)
    scale = (groups.amax(-1, keepdim=True) - offset) / levels
    for _ in range(_REFITS[packing]):
        codes = _codes(groups, scale, offset, levels)
        middle = codes.mean(-1, keepdim=True)
        codes -= middle
        spread = codes.square().sum(-1, keepdim=True)
        scale = ((codes * groups).sum(-1, keepdim=True) / spread).where(spread > 0, scale)
        offset = mean - scale * middle
    pairs = torch.cat([scale, offset], dim=-1).half()
    scale, offset = pairs.float().split(1, dim=-1)
    return _codes(groups, scale, offset, levels).to(torch.uint8), pairs


def pack(weight: Tensor, packing: str) -> tuple[Tensor, Tensor]:
    """The codes and the table of a (rows, width) weight, as `ops.packing` describes them."""
    (rows, width), columns = weight.shape, GROUP_COLUMNS[packing]
    padded = padded_width(width)
    codes = weight.new_empty((rows, padded if packing == "int8" else padded // 2), dtype=torch.uint8)
    pairs = weight.new_empty((rows, padded // columns, 2), dtype=torch.float16)
    step = max(1, _ELEMENTS_AT_ONCE.get(weight.device.type, _ELEMENTS_AT_ONCE["cpu"]) // padded)
    for first in range(0, 0 if weight.is_meta else rows, step):
        part = slice(first, first + step)
        values = F.pad(weight[part].float(), (0, padded - width), mode="replicate")
        found, pairs[part] = _fit(values.unflatten(1, (-1, columns)), packing)
        found = found.flatten(1)
        codes[part] = found if packing == "int8" else found[:, ::2] | found[:, 1::2] << 4
    return codes, pairs
