"""Projections of a batch in one launch, for what cuBLAS can't do: several weights, packed ones, or a residual."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels import common
from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded, pick, register_budget, wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.kernels.linear_epilogue import finish, locate, output_sizes
from fastdecode.kernels.matmul import most_packed_rows, weight_tile
from fastdecode.kernels.packing import SMALLEST_TILE, packing_of, tables_of
from fastdecode.quantization.weight import Weight

_MOST_SPLITS = 16
_BYTES_IN_FLIGHT = 72 << 10  # of one program's operands, which any card's shared memory holds


class Tiles(NamedTuple):
    """How `linear_tiles` is launched. With several `splits`, a program sums over a share of the input columns."""

    rows: int
    outputs: int
    inputs: int
    stages: int
    splits: int


@triton.jit(do_not_specialize=["rows", "steps"])
def linear_tiles(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tuple,
    tables: tl.tuple,
    biases: tl.tuple,
    bias_strides: tl.tuple,
    scales: tl.tuple,
    gains: tl.tensor,
    residual: tl.tensor,
    x_stride: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    SECOND_ROW: tl.constexpr,
    BIAS_PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Project a batch by several weights, and apply the epilogue.

    x: (rows, WIDTH). weights: each (size, WIDTH). Writes out: (splits, rows, width).

    A program takes BLOCK_ROWS rows of x and BLOCK_OUT rows of one weight. The grid's second axis counts the splits,
    each of which has up to `steps` tiles of BLOCK_IN columns. If GATED, the second weight is read from SECOND_ROW on.
    """
    wait_for_inputs(DEPENDENT)
    ALL_STEPS: tl.constexpr = (WIDTH + BLOCK_IN - 1) // BLOCK_IN
    row_blocks = tl.cdiv(rows, BLOCK_ROWS)  # programs that read the same weights are neighbours, to share the cache
    part, size, offset, block = locate(tl.program_id(0) // row_blocks, sizes, BLOCK_OUT)
    split = tl.program_id(1)
    row = (tl.program_id(0) % row_blocks).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    present = row < rows
    outputs = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    own = outputs.to(tl.int64)[:, None]
    owned = (own < size) | WHOLE_BLOCKS
    weight = pick(weights, part)

    y = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    multiplier = y
    for step in range(split * steps, tl.minimum(split * steps + steps, ALL_STEPS)):
        start = step * BLOCK_IN
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        inside = (columns < WIDTH) | (WIDTH % BLOCK_IN == 0)
        inputs = tl.load(x + row * x_stride + columns, present & inside, 0.0)
        tile = weight_tile(
            weight, tables, part, rows=own, owned=owned, start=start, WIDTH=WIDTH, PACKING=PACKING, COLUMNS=BLOCK_IN
        )
        y = tl.dot(inputs, tl.trans(tile).to(inputs.dtype), y, input_precision="ieee")
        if GATED:
            tile = weight_tile(
                weights[1],
                tables,
                part + 1,
                rows=own + SECOND_ROW,
                owned=owned,
                start=start,
                WIDTH=WIDTH,
                PACKING=PACKING,
                COLUMNS=BLOCK_IN,
            )
            multiplier = tl.dot(inputs, tl.trans(tile).to(inputs.dtype), multiplier, input_precision="ieee")

    kept = present & (outputs[None, :] < size)
    y = finish(
        y=y,
        multiplier=multiplier,
        biases=biases,
        bias_strides=bias_strides,
        scales=scales,
        gains=gains,
        residual=residual,
        part=part,
        row=row,
        columns=outputs[None, :],
        offset=offset,
        width=width,
        inside=kept,
        BIAS_PARTS=BIAS_PARTS,
        ACTIVATION=ACTIVATION,
        GATED=GATED,
    )
    tl.store(out + (split.to(tl.int64) * rows + row) * width + offset + outputs[None, :], y, kept)


def tiles_for(x: Tensor, weights: Sequence[Weight], gated: bool) -> Tiles:
    """Choose the tiles. They change only where the rows of x pass a power of two, so few lengths compile anew."""
    rows, width, packed, streams = padded(len(x)), x.shape[1], weights[0].packed, 1 + gated
    processors, total = common.processors(x.device), sum(weight.outputs for weight in weights)
    if x.dtype == torch.float32:  # fp32 operands are held in registers
        block_rows, outputs, inputs, stages = SMALLEST_DOT, 2 * SMALLEST_DOT // streams, SMALLEST_TILE, 3
    elif packed:
        block_rows = padded(rows, SMALLEST_DOT, most_packed_rows(weights[0], gated))
        outputs, inputs, stages = 64, SMALLEST_TILE, 3
    else:  # taller tiles read x less often, but most multiprocessors must get one
        block_rows = padded(rows, SMALLEST_DOT, 64)
        outputs = 64 if 3 * total >= 2 * processors * 64 * streams else 32
        inputs = 128 if outputs * streams == 32 else 64
        stages = min(5, 1 + _BYTES_IN_FLIGHT // ((block_rows + outputs * streams) * inputs * x.element_size()))
        if common.is_hopper(x.device) and outputs * streams == 32:  # a program then has a multiprocessor to itself
            outputs, inputs, stages = 16 if total <= 16 * processors else 32, 256, 4
    programs = blocks(rows, block_rows) * blocks(total, outputs)  # of one split, where each reads a single weight
    # Unpacking keeps a multiprocessor busy, so all must have work. A few can stream plain weights at nearly full speed.
    if packed:
        wanted = min(blocks(2 * processors, programs), width // 128) if programs < processors * streams else 1
    else:
        wanted = min(blocks(processors, programs), width // 1024) if 4 * programs < processors else 1
    steps = blocks(width, inputs)
    splits = blocks(steps, blocks(steps, max(1, min(wanted, _MOST_SPLITS))))  # so that none is empty
    return Tiles(rows=block_rows, outputs=outputs, inputs=inputs, stages=stages, splits=splits)


def project_tiles(
    *, out: Tensor, x: Tensor, weights: Sequence[Weight], tiles: Tiles, epilogue: Mapping[str, object]
) -> Tensor:
    """Fill `out`, rounding the weights to x's dtype. `epilogue` holds the arguments of `linear_epilogue.finish`.

    With several splits it must leave the sums as they are, since they have yet to be added up.
    """
    (rows, width), gated = x.shape, bool(epilogue["GATED"])
    sizes, halves = output_sizes(weights, gated), gated and len(weights) == 1
    weights = tuple(weights) * (1 + halves)
    launch(linear_tiles, (blocks(rows, tiles.rows) * sum(blocks(size, tiles.outputs) for size in sizes), tiles.splits))(
        out=out,
        x=x,
        weights=tuple(weight.matrix for weight in weights),
        tables=tables_of(weights),
        x_stride=x.stride(0),
        sizes=sizes,
        width=out.stride(0),
        rows=rows,
        steps=blocks(blocks(width, tiles.inputs), tiles.splits),
        WIDTH=width,
        PACKING=packing_of(weights[0].format),
        SECOND_ROW=sizes[0] if halves else 0,
        WHOLE_BLOCKS=all(size % tiles.outputs == 0 for size in sizes),
        BLOCK_ROWS=tiles.rows,
        BLOCK_OUT=tiles.outputs,
        BLOCK_IN=tiles.inputs,
        num_stages=tiles.stages,
        **epilogue,
        **register_budget(255),
    )
    return out
