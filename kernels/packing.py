"""Reads a tile of a weight in any of the packings of `fastdecode.quantization.weight.PACKINGS`."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import pick
from fastdecode.kernels.layouts import layout_of, layout_tile
from fastdecode.quantization.weight import PACKED_COLUMNS, Format, Weight

SMALLEST_TILE = PACKED_COLUMNS


def packing_of(form: Format) -> str:
    """The kernels' PACKING. Where they are compiled for each size of group, it is the format's name."""
    return form.name if layout_of(form.name) else form.packing


@triton.constexpr_function
def is_affine(packing: str) -> bool:
    return packing in ("int8", "int4", "int4_64")


def _scale_tables(weight: Weight) -> tuple[Tensor, ...]:
    """A weight's tables without its order, which is applied to the inputs before the product."""
    return weight.tables[:1] if weight.format.packing in ("zero4", "zero8") else weight.tables


def tables_of(weights: Sequence[Weight]) -> tuple | None:
    """The `tables` of `load_tile`: tables[i][j] is the i-th table of weight j. The format's scalars come last."""
    each = [(*_scale_tables(weight), *weight.format.triton_scalars()) for weight in weights]
    return tuple(zip(*each, strict=True)) or None


@triton.jit
def _as_float(codes: tl.tensor) -> tl.tensor:
    """Convert codes to fp32 through the bits of 2²³ + code. The conversion instruction has an eighth of the rate."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def block_scales(
    tables: tl.tuple, part: tl.tensor, elements: tl.tensor, mask: tl.tensor, NESTED: tl.constexpr
) -> tl.tensor:
    """The scales of the blocks that hold `elements`, as `fastdecode.quantization.table` describes them."""
    blocks = elements >> pick(tables[len(tables) - 1], part)
    scales = tl.load(pick(tables[0], part) + blocks, mask, 0)
    if NESTED:
        outer = tl.load(pick(tables[2], part) + blocks // 256, mask, 0.0)
        scales = tl.load(pick(tables[3], part) + scales.to(tl.int32)) * outer + tl.load(pick(tables[4], part))
    return scales


@triton.jit
def _affine_or_table_tile(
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
    """`load_tile` for the affine formats and those with a table, as (rows, groups, columns)."""
    GROUP: tl.constexpr = 64 if PACKING == "int8" or PACKING == "int4_64" else 32
    BYTES: tl.constexpr = GROUP if PACKING == "int8" else GROUP // 2
    GROUPS: tl.constexpr = (WIDTH + 63) // 64 * 64 // GROUP
    group = start // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :, None]
    # Tiles start afresh with each group of a norm, so the last can overhang even if COLUMNS divides the width.
    mask = owned[:, :, None] & (group < GROUPS)
    index = rows[:, :, None] * GROUPS + group
    codes = tl.load(weight + index * BYTES + tl.arange(0, BYTES)[None, None, :], mask, 0)
    if is_affine(PACKING):
        if PACKING != "int8":
            codes = tl.interleave(codes & 15, codes >> 4)
        pairs = pick(tables[0], part) + 2 * index
        values = _as_float(codes) * tl.load(pairs, mask, 0.0).to(tl.float32) + tl.load(pairs + 1, mask, 0.0)
    else:
        values = tl.load(pick(tables[1], part) + tl.interleave(codes >> 4, codes & 15).to(tl.int32))
        values *= block_scales(tables, part=part, elements=index * GROUP, mask=mask, NESTED=PACKING == "nested4")
    return values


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
    if layout_of(PACKING) != "":
        values = layout_tile(weight, tables, part, rows, owned, start, WIDTH, PACKING, COLUMNS)
    else:
        values = _affine_or_table_tile(weight, tables, part, rows, owned, start, WIDTH, PACKING, COLUMNS)
    return tl.reshape(values, (rows.shape[0], COLUMNS))
