"""Multiplies single rows by their experts' matrices, where those are stored as (inputs, outputs), as in gpt-oss."""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, load_wide, register_budget, wait_for_inputs
from fastdecode.kernels.launch import launch

_RUN_BYTES = 128  # of each row that a program reads: a line of the cache
_BLOCK_IN = 128


@triton.jit(do_not_specialize=["steps"])
def inputs_major_rows(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    steps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """x: (pairs / COPIES, WIDTH). weights: (EXPERTS, WIDTH, SIZE). ids: (pairs,), clamped. Writes out: (pairs, SIZE).

    A program takes BLOCK_OUT outputs of one pair, and walks down the matrix BLOCK_IN rows at a time.
    """
    wait_for_inputs(DEPENDENT)
    pair = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    owned = (outputs[None, :] < SIZE) | (SIZE % BLOCK_OUT == 0)
    weights += tl.minimum(tl.maximum(tl.load(ids + pair), 0), EXPERTS - 1).to(tl.int64) * WIDTH * SIZE
    x += pair // COPIES * WIDTH
    sums = tl.zeros((BLOCK_IN, BLOCK_OUT), tl.float32)
    for step in tl.range(steps, num_stages=3):
        rows = (step * BLOCK_IN + tl.arange(0, BLOCK_IN)[:, None]).to(tl.int64)
        inside = (rows < WIDTH) | (WIDTH % BLOCK_IN == 0)
        sums += load_wide(weights + rows * SIZE + outputs[None, :], inside & owned) * load_wide(x + rows, inside)
    tl.store(out + pair * SIZE + outputs, tl.sum(sums, 0), outputs < SIZE)


def each_by_its_columns(*, out: Tensor, x: Tensor, ids: Tensor, stack: Tensor) -> None:
    """Fill row i of `out` with x[i // copies] @ stack[ids[i]]. All are contiguous. One launch."""
    count, width, size = stack.shape
    block_out = _RUN_BYTES // stack.element_size()
    launch(inputs_major_rows, (blocks(size, block_out), len(out)))(
        out=out,
        x=x,
        weights=stack,
        ids=ids,
        steps=blocks(width, _BLOCK_IN),
        SIZE=size,
        WIDTH=width,
        COPIES=len(out) // len(x),
        EXPERTS=count,
        BLOCK_OUT=block_out,
        BLOCK_IN=_BLOCK_IN,
        num_warps=4,
        **register_budget(168),  # for three programs on a multiprocessor
    )
