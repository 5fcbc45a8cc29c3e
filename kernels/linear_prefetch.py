"""What a projection does, under dependent launch, while the kernel before it still runs."""

import triton
import triton.language as tl

from fastdecode.kernels.common import pick, prefetch
from fastdecode.kernels.linear_epilogue import locate


@triton.jit
def prefetch_first_tiles(
    weights: tl.tuple,
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    SECOND_ROW: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    """Prefetch the first BLOCK_IN columns of this program's rows of plain weights. Arguments are `linear_fused`'s."""
    LINE: tl.constexpr = 1024 // weights[0].dtype.element_ty.primitive_bitwidth  # the columns in 128 bytes
    LINES: tl.constexpr = (BLOCK_IN + LINE - 1) // LINE
    part, size, _, block = locate(tl.program_id(0), sizes, BLOCK_OUT)
    index = tl.arange(0, BLOCK_OUT * LINES)
    rows = tl.minimum(block.to(tl.int64) * BLOCK_OUT + index // LINES, size - 1)
    columns = tl.minimum(index % LINES * LINE, WIDTH - 1)
    prefetch(pick(weights, part) + rows * WIDTH + columns)
    if GATED:
        prefetch(weights[1] + (rows + SECOND_ROW) * WIDTH + columns)
