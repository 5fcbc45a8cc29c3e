"""What follows a projection: bias, activation, gating and residual.

Output columns are cut into blocks, and each weight's columns start a new block, so a program sees one weight (or,
when gated, the same rows of two).
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from fastdecode.kernels.common import as_mask, load_wide, pick, silu, wait_for_inputs
from fastdecode.quantization.weight import Weight


def output_sizes(weights: Sequence[Weight], gated: bool) -> tuple[int, ...]:
    """The widths of the parts that are concatenated into the result."""
    sizes = tuple(weight.outputs for weight in weights)
    return (sum(sizes) // 2,) if gated else sizes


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
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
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
    bias_strides: tl.tuple,
    scales: tl.tuple,
    gains: tl.tensor,
    residual: tl.tensor,
    part: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    offset: tl.tensor,
    width: tl.tensor,
    inside: tl.tensor,
    BIAS_PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """The results for an fp32 tile of sums at `columns` of `part`, which starts at `offset` in rows of `width`.

    Not every weight needs a bias: BIAS_PARTS has two bits for each one that is there, which name its part.
    """
    if biases is not None:
        for index in tl.static_range(len(biases)):
            pointers = biases[index] + row * bias_strides[index] + columns
            if GATED and (BIAS_PARTS >> 2 * index) & 3 == 1:
                multiplier += load_wide(pointers, inside)
            else:
                y += load_wide(pointers, inside & as_mask(part == (BIAS_PARTS >> 2 * index) & 3))
    if scales is not None:
        y *= pick(scales, part)
        if GATED:
            multiplier *= scales[1]
    y = activate(y, ACTIVATION)
    if GATED:
        y *= multiplier
    if gains is not None:
        y *= load_wide(gains + row * 0 + offset + columns, inside)
    if residual is not None:
        y += load_wide(residual + row * width + offset + columns, inside)
    return y


@triton.jit
def _total(pointers: tl.tensor, stride: tl.tensor, inside: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = load_wide(pointers, inside)
    for split in tl.static_range(1, SPLITS):
        total += load_wide(pointers + split * stride, inside)
    return total


@triton.jit(do_not_specialize=["rows"])
def linear_epilogue(
    out: tl.tensor,
    products: tl.tuple,
    product_strides: tl.tuple,
    biases: tl.tuple,
    bias_strides: tl.tuple,
    scales: tl.tuple,
    gains: tl.tensor,
    residual: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    rows: tl.tensor,
    BIAS_PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Apply the epilogue to matrix products that another kernel wrote.

    products: one (SPLITS·rows, size) for each part, whose splits are added up. Writes out: (rows, width).

    A program takes BLOCK columns of one row.
    """
    wait_for_inputs(DEPENDENT)
    row_blocks = tl.num_programs(0) // rows
    row = (tl.program_id(0) // row_blocks).to(tl.int64)
    part, size, offset, block = locate(tl.program_id(0) % row_blocks, sizes, BLOCK)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    inside = columns < size
    stride = tl.full((), 0, tl.int64) + pick(product_strides, part)
    y = _total(pick(products, part) + row * stride + columns, rows * stride, inside, SPLITS)
    multiplier = y
    if GATED:  # the two parts have the same stride
        multiplier = _total(products[1] + row * stride + columns, rows * stride, inside, SPLITS)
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
        columns=columns,
        offset=offset,
        width=width,
        inside=inside,
        BIAS_PARTS=BIAS_PARTS,
        ACTIVATION=ACTIVATION,
        GATED=GATED,
    )
    tl.store(out + row * width + offset + columns, y, inside)
