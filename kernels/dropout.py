"""The kernel of `fastdecode/ops/dropout.py`."""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, load_wide, padded, strides, wait_for_inputs
from fastdecode.kernels.launch import launch

_BLOCK = 1024


@triton.jit
def _scrambled(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit(do_not_specialize=["tokens", "site", "threshold"], do_not_specialize_on_alignment=["seeds", "lengths"])
def dropout_rows(
    out: tl.tensor,
    x: tl.tensor,
    seeds: tl.tensor,
    lengths: tl.tensor,
    x_strides: tl.tuple,
    tokens: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """x, out: (batch, tokens, WIDTH). seeds, lengths: (batch,). A program writes BLOCK columns of one token."""
    wait_for_inputs(DEPENDENT)
    place = tl.program_id(0).to(tl.int64)
    row = place // tokens
    token = place % tokens
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    key = _scrambled(tl.load(seeds + row).to(tl.uint32))
    key = _scrambled(key + site.to(tl.uint32))
    key = _scrambled(key + (tl.load(lengths + row) + token).to(tl.uint32))
    draws = (_scrambled(key + columns.to(tl.uint32)) >> 8).to(tl.int32)
    values = load_wide(x + row * x_strides[0] + token * x_strides[1] + columns, inside)
    tl.store(out + place * WIDTH + columns, values * tl.where(draws >= threshold, gain, 0.0), inside)


def dropout_into(
    *, out: Tensor, x: Tensor, seeds: Tensor, lengths: Tensor, site: int, threshold: int, gain: float
) -> Tensor:
    """Write the dropout of x to `out`. An element is kept if its 24 random bits are at least `threshold`."""
    batch, tokens, width = out.shape
    block = padded(width, most=_BLOCK)
    launch(dropout_rows, (batch * tokens, blocks(width, block)))(
        out=out,
        x=x,
        seeds=seeds,
        lengths=lengths,
        x_strides=strides(x, 2),
        tokens=tokens,
        site=site,
        threshold=threshold,
        gain=gain,
        WIDTH=width,
        BLOCK=block,
        num_warps=4,
    )
    return out
