"""A tiled matrix product, for what cuBLAS can't do: packed weights, and a different weight for each group of rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded, register_budget, wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.kernels.linear_epilogue import activate
from fastdecode.kernels.packing import SMALLEST_TILE, load_tile, tables_of
from fastdecode.quantization.weight import Weight


@triton.jit
def _tile(
    weights: tl.tensor,
    tables: tl.tuple,
    rows: tl.tensor,
    owned: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if PACKING == "plain":
        columns = start + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(weights + rows * WIDTH + columns, owned & ((columns < WIDTH) | (WIDTH % COLUMNS == 0)), 0.0)
    else:
        part = tl.full((), 0, tl.int32)
        tile = load_tile(
            weights,
            tables,
            part=part,
            rows=rows,
            owned=owned,
            start=start,
            WIDTH=WIDTH,
            PACKING=PACKING,
            COLUMNS=COLUMNS,
        )
    return tl.trans(tile)


@triton.jit(do_not_specialize=["tokens", "steps"])
def matmul_tiles(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    tables: tl.tuple,
    places: tl.tensor,
    ends: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """x: (tokens / COPIES, WIDTH). Writes out: (tokens, SIZE). weights: (SIZE, WIDTH), or 2·SIZE rows if GATED.

    A program takes BLOCK_OUT outputs of one segment of the tokens. Without `ends`, a segment is one tile. With it,
    `weights` is a stack, and segment e is places[ends[e - 1] : ends[e]], the tokens of its e-th matrix: one that no
    token chose is never read.
    """
    wait_for_inputs(DEPENDENT)
    OUT_BLOCKS: tl.constexpr = (SIZE + BLOCK_OUT - 1) // BLOCK_OUT
    segment = tl.program_id(0) // OUT_BLOCKS
    outputs = tl.program_id(0) % OUT_BLOCKS * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    rows = outputs.to(tl.int64)[:, None]
    owned = (rows < SIZE) | (SIZE % BLOCK_OUT == 0)
    if ends is None:
        begin = segment * BLOCK_TOKENS
        end = tl.minimum(begin + BLOCK_TOKENS, tokens)
    else:
        begin = tl.load(ends + segment - 1, segment > 0, 0)
        end = tl.load(ends + segment)
        rows += segment.to(tl.int64) * (2 * SIZE if GATED else SIZE)

    for first in range(begin, end, BLOCK_TOKENS):
        place = (first + tl.arange(0, BLOCK_TOKENS)[:, None]).to(tl.int64)
        present = place < end
        if places is not None:
            place = tl.load(places + place, present, 0)
        y = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), tl.float32)
        multiplier = y
        for step in range(steps):
            start = step * BLOCK_IN
            columns = start + tl.arange(0, BLOCK_IN)[None, :]
            inside = (columns < WIDTH) | (WIDTH % BLOCK_IN == 0)
            inputs = tl.load(x + place // COPIES * x_stride + columns, present & inside, 0.0)
            tile = _tile(
                weights, tables, rows=rows, owned=owned, start=start, WIDTH=WIDTH, PACKING=PACKING, COLUMNS=BLOCK_IN
            )
            y = tl.dot(inputs, tile.to(inputs.dtype), y, input_precision="ieee")
            if GATED:
                tile = _tile(
                    weights,
                    tables,
                    rows=rows + SIZE,
                    owned=owned,
                    start=start,
                    WIDTH=WIDTH,
                    PACKING=PACKING,
                    COLUMNS=BLOCK_IN,
                )
                multiplier = tl.dot(inputs, tile.to(inputs.dtype), multiplier, input_precision="ieee")
        y = activate(y, ACTIVATION)
        if GATED:
            y *= multiplier
        tl.store(out + place * SIZE + outputs[None, :], y, present & (outputs[None, :] < SIZE))


def matmul(
    *,
    out: Tensor,
    x: Tensor,
    weight: Weight,
    segments: tuple[Tensor, Tensor] | None = None,
    activation: str = "none",
    gated: bool = False,
) -> Tensor:
    """Fill `out`, rounding the weight to x's dtype. `segments` are the `places` and `ends` of `matmul_tiles`."""
    (tokens, size), width = out.shape, x.shape[1]
    places, ends = segments or (None, None)
    if x.dtype == torch.float32:  # its products are held in registers
        block_tokens, block_out = SMALLEST_DOT, 2 * SMALLEST_DOT
    elif ends is not None:
        block_tokens, block_out = padded(2 * tokens // len(ends), SMALLEST_DOT, 64), 64
    else:  # codes that are looked up in a table need an address each, which leaves fewer registers for sums
        block_tokens, block_out = 64 if weight.format.looks_up_codes else 128, 64
    count = blocks(tokens, block_tokens) if ends is None else len(ends)
    launch(matmul_tiles, (count * blocks(size, block_out),))(
        out=out,
        x=x,
        weights=weight.matrix,
        tables=tables_of([weight]),
        places=places,
        ends=ends,
        x_stride=x.stride(0),
        tokens=tokens,
        steps=blocks(width, SMALLEST_TILE),
        SIZE=size,
        WIDTH=width,
        COPIES=tokens // len(x),
        PACKING=weight.format.packing,
        ACTIVATION=activation,
        GATED=gated,
        BLOCK_TOKENS=block_tokens,
        BLOCK_OUT=block_out,
        BLOCK_IN=SMALLEST_TILE,
        num_stages=3,
        **register_budget(255),
    )
    return out
