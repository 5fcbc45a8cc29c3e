"""Writes a packed weight out in full, so that cuBLAS can multiply a long prompt by it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks
from fastdecode.kernels.launch import launch
from fastdecode.kernels.matmul import weight_tile
from fastdecode.kernels.packing import packing_of, tables_of
from fastdecode.quantization.weight import Weight

_BLOCK_OUT = 16
_BLOCK_IN = 256


@triton.jit
def unpack_tiles(
    out: tl.tensor,
    weights: tl.tensor,
    tables: tl.tuple,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    """Dequantise a weight into `out` (size, WIDTH). A program takes one tile."""
    STEPS: tl.constexpr = (WIDTH + BLOCK_IN - 1) // BLOCK_IN
    rows = (tl.program_id(0) // STEPS).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[:, None]
    start = tl.program_id(0) % STEPS * BLOCK_IN
    owned = rows < size
    part = tl.full((), 0, tl.int32)
    tile = weight_tile(
        weights, tables, part, rows=rows, owned=owned, start=start, WIDTH=WIDTH, PACKING=PACKING, COLUMNS=BLOCK_IN
    )
    columns = start + tl.arange(0, BLOCK_IN)[None, :]
    tl.store(out + rows * WIDTH + columns, tile, owned & (columns < WIDTH))


def unpack(weight: Weight, dtype: torch.dtype) -> Tensor:
    """A scratch copy of the weight's values, rounded to `dtype`. Its columns stay in their stored order."""
    out = weight.matrix.new_empty(weight.shape, dtype=dtype)
    launch(unpack_tiles, (blocks(weight.outputs, _BLOCK_OUT) * blocks(weight.inputs, _BLOCK_IN),))(
        out=out,
        weights=weight.matrix,
        tables=tables_of([weight]),
        size=weight.outputs,
        WIDTH=weight.inputs,
        PACKING=packing_of(weight.format),
        BLOCK_OUT=_BLOCK_OUT,
        BLOCK_IN=_BLOCK_IN,
    )
    return out
