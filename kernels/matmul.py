"""A grouped matrix product: each expert's weight multiplies the rows of a batch that chose it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels import addresses, common
from fastdecode.kernels.addresses import expert_tables, pointer_at
from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded, register_budget, wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.kernels.linear_epilogue import activate
from fastdecode.kernels.packing import SMALLEST_TILE, load_tile, packing_of, tables_of
from fastdecode.quantization.stacks import holder, layout_of
from fastdecode.quantization.weight import Weight

_FEW_TOKENS = 256


@triton.jit
def weight_tile(
    weights: tl.tensor,
    tables: tl.tuple,
    part: tl.tensor,
    rows: tl.tensor,
    owned: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`packing.load_tile`, for plain weights too."""
    if PACKING == "plain":
        columns = start + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(weights + rows * WIDTH + columns, owned & ((columns < WIDTH) | (WIDTH % COLUMNS == 0)), 0.0)
    else:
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
    return tile


@triton.jit(do_not_specialize=["steps"])
def matmul_tiles(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    tables: tl.tuple,
    addresses: tl.tensor,
    places: tl.tensor,
    ends: tl.tensor,
    x_stride: tl.tensor,
    steps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
    EXPERTS: tl.constexpr,
    PACKING: tl.constexpr,
    ADDRESSES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    INPUTS_MAJOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Multiply each pair of a token and an expert by that expert's matrix.

    x: (pairs / COPIES, WIDTH). Writes out: (pairs, SIZE). weights: (EXPERTS·SIZE, WIDTH), twice the rows if GATED.

    Expert e has the pairs places[ends[e - 1] : ends[e]], which are cut into tiles of BLOCK_TOKENS. A program takes
    BLOCK_OUT outputs of one tile. The grid has room for any routing, and the programs beyond the last tile do nothing.
    An expert that no token chose is never read.

    With `addresses`, (EXPERTS, ADDRESSES) as in `addresses.Table`, the weights are only the first expert's.
    If INPUTS_MAJOR, they are (EXPERTS, WIDTH, SIZE), plain and not GATED.
    """
    wait_for_inputs(DEPENDENT)
    OUT_BLOCKS: tl.constexpr = (SIZE + BLOCK_OUT - 1) // BLOCK_OUT
    index = tl.program_id(0) // OUT_BLOCKS
    each = tl.arange(0, BLOCK_EXPERTS)
    exists = each < EXPERTS
    lengths = tl.load(ends + each, exists, 0) - tl.load(ends + each - 1, exists & (each > 0), 0)
    counts = (lengths + (BLOCK_TOKENS - 1)) // BLOCK_TOKENS
    earlier = tl.cumsum(counts, 0) <= index  # the experts whose tiles all come before this one
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.sum(tl.where(earlier, lengths - counts * BLOCK_TOKENS, 0)) + index * BLOCK_TOKENS
    place = (first + tl.arange(0, BLOCK_TOKENS)[:, None]).to(tl.int64)
    present = place < tl.load(ends + expert)
    place = tl.load(places + place, present, 0)
    outputs = tl.program_id(0) % OUT_BLOCKS * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    rows = outputs.to(tl.int64)[:, None]
    owned = (rows < SIZE) | (SIZE % BLOCK_OUT == 0)
    if INPUTS_MAJOR:
        weights += expert.to(tl.int64) * WIDTH * SIZE
    elif addresses is None:
        rows += expert.to(tl.int64) * (2 * SIZE if GATED else SIZE)
    else:
        weights = pointer_at(addresses + expert * ADDRESSES, weights, ALIGNMENT)
        if tables is not None:
            tables = expert_tables(addresses + expert * ADDRESSES, tables, ALIGNMENT)
    part = tl.full((), 0, tl.int32)

    y = tl.zeros((BLOCK_TOKENS, BLOCK_OUT), tl.float32)
    multiplier = y
    for step in range(steps):
        start = step * BLOCK_IN
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        inside = (columns < WIDTH) | (WIDTH % BLOCK_IN == 0)
        inputs = tl.load(x + place // COPIES * x_stride + columns, present & inside, 0.0)
        if INPUTS_MAJOR:
            lines = (start + tl.arange(0, BLOCK_IN)[:, None]).to(tl.int64)
            exist = (lines < WIDTH) | (WIDTH % BLOCK_IN == 0)
            kept = (outputs[None, :] < SIZE) | (SIZE % BLOCK_OUT == 0)
            factor = tl.load(weights + lines * SIZE + outputs[None, :], exist & kept, 0.0)
        else:
            factor = tl.trans(weight_tile(weights, tables, part, rows, owned, start, WIDTH, PACKING, BLOCK_IN))
        y = tl.dot(inputs, factor.to(inputs.dtype), y, input_precision="ieee")
        if GATED:
            tile = weight_tile(
                weights,
                tables,
                part,
                rows=rows + SIZE,
                owned=owned,
                start=start,
                WIDTH=WIDTH,
                PACKING=PACKING,
                COLUMNS=BLOCK_IN,
            )
            multiplier = tl.dot(inputs, tl.trans(tile).to(inputs.dtype), multiplier, input_precision="ieee")
    y = activate(y, ACTIVATION)
    if GATED:
        y *= multiplier
    tl.store(out + place * SIZE + outputs[None, :], y, present & (outputs[None, :] < SIZE))


def most_packed_rows(weight: Weight, gated: bool) -> int:
    """The most rows of x in a tile of 64 outputs, with which each thread loads 16 bytes of codes.

    Gating doubles the sums, and codes that are looked up in a table need an address each. Both take registers.
    """
    return 128 // (1 + gated) // (1 + weight.format.looks_up_codes)


def tile_shape(
    x: Tensor, *, stack: Weight, result: torch.dtype, tokens: int, choices: int, count: int, gated: bool
) -> tuple[int, int]:
    """A tile's tokens and outputs. They change only where `tokens` passes a power of two up to 256."""
    if x.dtype == torch.float32:  # fp32 operands are held in registers
        return SMALLEST_DOT, 2 * SMALLEST_DOT
    if tokens <= _FEW_TOKENS:  # room for twice an expert's even share
        return padded(2 * padded(tokens) * choices // count, SMALLEST_DOT, min(64, most_packed_rows(stack, gated))), 64
    if stack.packed:
        return most_packed_rows(stack, gated), 64
    wide = common.is_hopper(x.device) and result != torch.float32  # storing fp32 takes more registers
    return 128, (256 if wide else 128) // (1 + gated)


def matmul(
    *,
    out: Tensor,
    x: Tensor,
    stack: Weight,
    segments: tuple[Tensor, Tensor],
    choices: int,
    activation: str = "none",
    gated: bool = False,
) -> Tensor:
    """Fill `out`, rounding the weights to x's dtype. `segments` are the `places` and `ends` of `matmul_tiles`."""
    (pairs, size), width = out.shape, x.shape[1]
    places, ends = segments
    count, tokens = len(ends), pairs // choices
    first = holder(stack)
    block_tokens, block_out = tile_shape(
        x, stack=first, result=out.dtype, tokens=tokens, choices=choices, count=count, gated=gated
    )
    most_tiles = (pairs + min(count, pairs) * (block_tokens - 1)) // block_tokens  # an expert's last may hold one pair
    large = block_tokens > 64 and not stack.packed
    launch(matmul_tiles, (most_tiles * blocks(size, block_out),))(
        out=out,
        x=x,
        weights=stack.matrix,
        tables=tables_of([first]),
        places=places,
        ends=ends,
        x_stride=x.stride(0),
        steps=blocks(width, SMALLEST_TILE),
        SIZE=size,
        WIDTH=width,
        COPIES=pairs // len(x),
        EXPERTS=count,
        PACKING=packing_of(first.format),
        INPUTS_MAJOR=layout_of(stack) == "inputs-major",
        ACTIVATION=activation,
        GATED=gated,
        BLOCK_EXPERTS=padded(count),
        BLOCK_TOKENS=block_tokens,
        BLOCK_OUT=block_out,
        BLOCK_IN=SMALLEST_TILE,
        num_warps=8 if large else 4,
        num_stages=3 if large or stack.packed or x.dtype == torch.float32 else 4,
        **addresses.table_of(stack).arguments(),
        **register_budget(255),
    )
    return out
