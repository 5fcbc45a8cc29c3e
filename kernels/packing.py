"""Reads a tile of a weight in any of the packings of `fastdecode.ops.packing`."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import pick

SMALLEST_TILE = 64  # columns of a packed weight


def describe(weights: Sequence[Tensor], width: int, packing: str, tables: Sequence[Tensor]) -> tuple | None:
    """The `tables` of `load_tile`: each kind of table for all weights, then log2 of each weight's block size."""
    if not tables:
        return None
    count = len(tables) // len(weights)
    kinds = tuple(tuple(tables[kind::count]) for kind in range(count))
    if packing in ("int8", "int4"):
        return kinds
    blocks = (len(weight) * width // len(scales) for weight, scales in zip(weights, kinds[0], strict=True))
    return (*kinds, tuple(block.bit_length() - 1 for block in blocks))


@triton.jit
def _as_float(codes: tl.tensor) -> tl.tensor:
    """By way of 2²³ + code, since the conversion instruction runs at an eighth of the rate."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _block_scales(
    tables: tl.tuple, part: tl.tensor, elements: tl.tensor, mask: tl.tensor, NESTED: tl.constexpr
) -> tl.tensor:
    blocks = elements >> pick(tables[len(tables) - 1], part)
    scales = tl.load(pick(tables[0], part) + blocks, mask, 0)
    if NESTED:
        outer = tl.load(pick(tables[2], part) + blocks // 256, mask, 0.0)
        scales = tl.load(pick(tables[3], part) + scales.to(tl.int32)) * outer + tl.load(pick(tables[4], part))
    return scales


@triton.jit
def load_tile(
    weight: tl.tensor,
    tables: tl.tuple,
    part: tl.tensor,
    rows: tl.tensor,
    owned: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """(rows, COLUMNS) packed values as fp32, from column `start`, a multiple of 64. Past the width, any finite value.

    rows (64-bit) and owned: (rows, 1). `part` says which of the weights that `tables` describes this is.
    The codes are loaded as (rows, groups, bytes), so that a thread holds whole groups and needs only their scales.
    """
    GROUP: tl.constexpr = 64 if PACKING == "int8" else 32
    BYTES: tl.constexpr = 64 if PACKING == "int8" else 16
    GROUPS: tl.constexpr = (WIDTH + 63) // 64 * 64 // GROUP
    group = start // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :, None]
    # Even if COLUMNS divides the width: tiles start afresh with each group of a norm, so the last can overhang.
    mask = owned[:, :, None] & (group < GROUPS)
    index = rows[:, :, None] * GROUPS + group
    codes = tl.load(weight + index * BYTES + tl.arange(0, BYTES)[None, None, :], mask, 0)
    if PACKING == "int8" or PACKING == "int4":
        if PACKING == "int4":
            codes = tl.interleave(codes & 15, codes >> 4)
        pairs = pick(tables[0], part) + 2 * index
        values = _as_float(codes) * tl.load(pairs, mask, 0.0).to(tl.float32) + tl.load(pairs + 1, mask, 0.0)
    else:
        values = tl.load(pick(tables[1], part) + tl.interleave(codes >> 4, codes & 15).to(tl.int32))
        values *= _block_scales(tables, part, index * GROUP, mask, PACKING == "nested4")
    return tl.reshape(values, (rows.shape[0], COLUMNS))
