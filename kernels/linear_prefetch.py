"""Prefetches a projection's weights under dependent launch, while the previous kernel still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from fastdecode.kernels.common import prefetch


@triton.jit
def prefetch_tile(
    weight: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    """Prefetch BLOCK_IN columns, from START on, of the first `rows` of a program's rows. A thread takes a row."""
    BYTES: tl.constexpr = min(BLOCK_IN, WIDTH - START) * weight.dtype.element_ty.primitive_bitwidth // 8
    APART: tl.constexpr = max(num_threads() // BLOCK_OUT, 1)  # so that all warps share the work
    thread = tl.arange(0, num_threads())
    wanted = (thread % APART == 0) & (thread // APART < rows)
    prefetch(weight + (first_row + thread // APART) * WIDTH + START, tl.where(wanted, BYTES, 0))
