"""What follows a projection: bias, activation, gating and residual.

Output columns are cut into blocks, and each weight's columns start a new block, so a program sees one weight (or,
when gated, the same rows of two).
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import load_wide, silu


def output_sizes(weights: Sequence[Tensor], gated: bool) -> tuple[int, ...]:
    """The widths of the parts that are concatenated into the result."""
    return tuple(weight.shape[0] for weight in (weights[:1] if gated else weights))


@triton.jit
def locate(block: tl.tensor, sizes: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """For a block of columns: its part, that part's size and first column in the result, and the block within it."""
    part = tl.full((), 0, tl.int32)
    offset = tl.full((), 0, tl.int32)
    size = offset + sizes[0]
    for index in tl.static_range(1, len(sizes)):
        blocks = tl.cdiv(size, BLOCK)
        later = block >= blocks
        part = tl.where(later, index, part)
        block = tl.where(later, block - blocks, block)
        offset = tl.where(later, offset + size, offset)
        size = tl.where(later, sizes[index], size)
    return part, size, offset, block


@triton.jit
def pick(pointers: tl.tuple, part: tl.tensor) -> tl.tensor:
    pointer = pointers[0]
    for index in tl.static_range(1, len(pointers)):
        pointer = tl.where(part == index, pointers[index], pointer)
    return pointer


@triton.jit
def _activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = silu(y)
    elif ACTIVATION == "gelu":
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        y = y / (1.0 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))  # (1 + tanh u) / 2 = sigmoid 2u
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    else:
        tl.static_assert(ACTIVATION == "none", "unknown activation")
    return y


@triton.jit
def finish(
    y: tl.tensor,
    multiplier: tl.tensor,
    biases: tl.tuple,
    part: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Add the biases to an fp32 tile at `columns` of `part`, activate it, and if GATED apply the multiplier."""
    if biases is not None:
        y += load_wide(pick(biases, part) + columns, inside)
        if GATED:
            multiplier += load_wide(biases[1] + columns, inside)
    y = _activate(y, ACTIVATION)
    if GATED:
        y *= multiplier
    return y


@triton.jit(do_not_specialize=["rows"])
def linear_epilogue(
    out: tl.tensor,
    products: tl.tuple,
    biases: tl.tuple,
    residual: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """products: one (rows, size) for each weight. out, residual: (rows, width). Writes `out` only.

    A program takes BLOCK columns of one row.
    """
    row_blocks = tl.num_programs(0) // rows
    row = (tl.program_id(0) // row_blocks).to(tl.int64)
    part, size, offset, block = locate(tl.program_id(0) % row_blocks, sizes, BLOCK)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    inside = columns < size
    y = load_wide(pick(products, part) + row * size + columns, inside)
    multiplier = y
    if GATED:
        multiplier = load_wide(products[1] + row * size + columns, inside)
    y = finish(y, multiplier, biases, part, columns, inside, ACTIVATION, GATED)
    places = row * width + offset + columns
    if residual is not None:
        y += load_wide(residual + places, inside)
    tl.store(out + places, y, inside)
