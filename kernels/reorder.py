"""Puts inputs in the order of a weight's stored columns, for GPTQ's act-order. The products then needn't know of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, load_wide, padded, wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.kernels.norm import moments, norm_scales


@triton.jit
def reorder_rows(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
    EXPERTS: tl.constexpr,
    CENTER: tl.constexpr,
    FACTOR: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Permute the columns of each row, after an optional norm.

    x: (rows / COPIES, WIDTH). order: (EXPERTS, WIDTH), clamped. Writes out: (rows, WIDTH).

    A program takes BLOCK columns of one row. With `ids`, (rows,), each row takes the order of its expert.
    """
    wait_for_inputs(DEPENDENT)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = columns < WIDTH
    if ids is not None:
        order += tl.minimum(tl.maximum(tl.load(ids + row), 0), EXPERTS - 1).to(tl.int64) * WIDTH
    sources = tl.minimum(tl.maximum(tl.load(order + columns, inside, 0), 0), WIDTH - 1)
    x += row // COPIES * x_stride
    y = load_wide(x + sources, inside)
    if norm_weight is not None:
        whole = tl.full((1, 1), True, tl.int1)
        mean, scale = moments(x, gate=None, present=whole, eps=eps, WIDTH=WIDTH, CENTER=CENTER, BLOCK=BLOCK)
        y = (y - mean) * scale * norm_scales(norm_weight + sources, inside, FACTOR, OFFSET)
        if norm_bias is not None:
            y += load_wide(norm_bias + sources, inside)
    tl.store(out + row * WIDTH + columns, y, inside)


def reorder(
    *,
    x: Tensor,
    order: Tensor,
    dtype: torch.dtype,
    ids: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    center: bool = False,
    factor: float = 1.0,
    offset: float = 0.0,
) -> Tensor:
    """The rows of a 2-D x, normalised as a whole and then reordered. With `ids`, one for each of them. One launch."""
    rows, width = len(x) if ids is None else ids.numel(), x.shape[1]
    out, block = x.new_empty((rows, width), dtype=dtype), padded(width, most=4096)
    launch(reorder_rows, (rows * blocks(width, block),))(
        out=out,
        x=x,
        order=order,
        ids=ids,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        x_stride=x.stride(0),
        eps=eps,
        WIDTH=width,
        COPIES=rows // len(x),
        EXPERTS=len(order),
        CENTER=center,
        FACTOR=factor,
        OFFSET=offset,
        BLOCK=block,
        num_warps=padded(block // 256, most=16),
    )
    return out
