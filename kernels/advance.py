"""Adds the tokens of a step to each row's length."""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, wait_for_inputs
from fastdecode.kernels.launch import launch

_BLOCK = 128


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["lengths", "counts"])
def advance_rows(
    lengths: tl.tensor, counts: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr = False
) -> None:
    """Add `counts` to `lengths`, both (rows,). A program takes BLOCK rows, and a thread one of them."""
    wait_for_inputs(DEPENDENT)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < rows
    tl.store(lengths + row, tl.load(lengths + row, inside) + tl.load(counts + row, inside), inside)


def advance(lengths: Tensor, counts: Tensor) -> None:
    """Add `counts` to `lengths`, in one launch."""
    launch(advance_rows, (blocks(len(lengths), _BLOCK),))(
        lengths=lengths, counts=counts, rows=len(lengths), BLOCK=_BLOCK, num_warps=4
    )
