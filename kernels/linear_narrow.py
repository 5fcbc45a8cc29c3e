"""A projection of a few rows to a few outputs, such as a router's. Its weight stays in the cache for all the rows."""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, load_wide, padded, wait_for_inputs
from fastdecode.kernels.launch import launch

MOST_OUTPUTS = 256


@triton.jit
def linear_narrow(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    x_stride: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """x: (rows, WIDTH). weights: (SIZE, WIDTH). Writes out: (rows, SIZE). A program takes BLOCK_OUT of a row's."""
    wait_for_inputs(DEPENDENT)
    row = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    sums = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    for start in range(0, WIDTH, BLOCK_IN):
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        inside = columns < WIDTH
        tile = load_wide(weights + outputs[:, None] * WIDTH + columns, (outputs[:, None] < SIZE) & inside)
        sums += tile * load_wide(x + row * x_stride + columns, inside)
    tl.store(out + row * SIZE + outputs, tl.sum(sums, 1), outputs < SIZE)


def project_narrow(*, out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Fill `out` with x @ weight.T, in fp32 arithmetic. x is 2-D."""
    size, width = weight.shape
    launch(linear_narrow, (blocks(size, 4), len(x)))(
        out=out,
        x=x,
        weights=weight,
        x_stride=x.stride(0),
        SIZE=size,
        WIDTH=width,
        BLOCK_OUT=4,
        BLOCK_IN=padded(width, most=1024),
    )
    return out
