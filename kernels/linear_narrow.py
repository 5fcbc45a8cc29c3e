"""A projection of a few rows to a few outputs, such as a router's. Its weight stays in the cache for all the rows."""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import as_mask, blocks, load_wide, padded, prefetch_span, wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.kernels.norm import moments

MOST_OUTPUTS = 256


@triton.jit
def linear_narrow(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    normed: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    x_stride: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Project a few rows to a few outputs.

    x: (rows, WIDTH). weights: (SIZE, WIDTH). Writes out: (rows, SIZE). A program takes BLOCK_OUT of a row's.

    With `norm_weight`, x goes through an RMSNorm first, and a row's first program also writes that to `normed`.
    """
    if DEPENDENT:
        first = tl.program_id(0) * BLOCK_OUT
        count = tl.where(tl.program_id(1) == 0, tl.minimum(SIZE - first, BLOCK_OUT) * WIDTH, 0)
        prefetch_span(weights + first * WIDTH, count)
        if norm_weight is not None:
            prefetch_span(norm_weight, tl.where(first == 0, WIDTH, 0))
    wait_for_inputs(DEPENDENT)
    row = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    x += row * x_stride
    if norm_weight is not None:
        whole = tl.full((1, 1), True, tl.int1)
        _, scale = moments(x, gate=None, present=whole, eps=eps, WIDTH=WIDTH, CENTER=False, BLOCK=BLOCK_IN)
    sums = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    for start in range(0, WIDTH, BLOCK_IN):
        columns = start + tl.arange(0, BLOCK_IN)[None, :]
        inside = columns < WIDTH
        tile = load_wide(weights + outputs[:, None] * WIDTH + columns, (outputs[:, None] < SIZE) & inside)
        inputs = load_wide(x + columns, inside)
        if norm_weight is not None:
            inputs = inputs * scale * (load_wide(norm_weight + columns, inside) + offset)
            tl.store(normed + row * WIDTH + columns, inputs, inside & as_mask(tl.program_id(0) == 0))
        sums += tile * inputs
    tl.store(out + row * SIZE + outputs, tl.sum(sums, 1), outputs < SIZE)


def project_narrow(
    *, out: Tensor, x: Tensor, weight: Tensor, norm: tuple[Tensor, Tensor, float, float] | None = None
) -> Tensor:
    """Fill `out` with x @ weight.T, in fp32 arithmetic. x is 2-D.

    norm: where to write the RMSNorm of x, which is then multiplied in its place, and its weight, epsilon and offset.
    """
    size, width = weight.shape
    normed, norm_weight, eps, offset = norm or (None, None, 0.0, 0.0)
    outputs, inputs = (1, 4096) if len(x) == 1 else (4, 1024)
    launch(linear_narrow, (blocks(size, outputs), len(x)))(
        out=out,
        x=x,
        weights=weight,
        normed=normed,
        norm_weight=norm_weight,
        eps=float(eps),
        offset=float(offset),
        x_stride=x.stride(0),
        SIZE=size,
        WIDTH=width,
        BLOCK_OUT=outputs,
        BLOCK_IN=padded(width, most=inputs),
    )
    return out
