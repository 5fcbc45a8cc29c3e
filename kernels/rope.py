"""RoPE's cosines and sines, and the gains of queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, load_wide, wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.ops.rope import RopeCall

_BLOCK = 128
_TURNS_PER_RADIAN = tl.constexpr(0.15915494309189535)
_QUARTER_TURN = tl.constexpr(1.5707963267948966)


@triton.jit
def _cosine_and_sine(angle: tl.tensor) -> tl.tuple:
    """Cosine and sine, within 1e-7 for any angle under 1e8: it removes quarter turns in fp64, and sums the series.

    The hardware's sine is inaccurate beyond a few turns, and libdevice's needs a stack for angles over 105,615.
    """
    quarters = angle.to(tl.float64) * tl.full((), 4 * _TURNS_PER_RADIAN, tl.float64)
    whole = tl.floor(quarters + 0.5)
    x = ((quarters - whole) * tl.full((), _QUARTER_TURN, tl.float64)).to(tl.float32)
    square = x * x
    sine = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    tail = 1 / 24 + square * (-1 / 720 + square * (1 / 40320 + square * (-1 / 3628800)))
    cosine = 1.0 + square * (-0.5 + square * tail)
    quadrant = whole.to(tl.int64)
    odd = (quadrant & 1) != 0
    sign = tl.where((quadrant & 2) != 0, -1.0, 1.0)
    return tl.where(odd, -sine, cosine) * sign, tl.where(odd, cosine, sine) * sign


@triton.jit(
    do_not_specialize=["stride", "tokens", "half", "size"], do_not_specialize_on_alignment=["lengths", "shifts"]
)
def rope_angles(
    out: tl.tensor,
    lengths: tl.tensor,
    shifts: tl.tensor,
    frequencies: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    half: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Compute the cosine and sine of each position's angles.

    lengths: (batch,). frequencies: (batch, half). Writes `out` (batch, tokens, 2, half).

    A program takes BLOCK of the `size` = batch·tokens·half angles.
    """
    wait_for_inputs(DEPENDENT)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    place = index // half
    column = index % half
    row = place // tokens
    position = tl.load(lengths + row, inside, 0) + place % tokens
    if shifts is not None:
        position += tl.load(shifts + row, inside, 0)
    cosine, sine = _cosine_and_sine(position.to(tl.float32) * load_wide(frequencies + row * stride + column, inside))
    out += 2 * place * half + column
    tl.store(out, cosine * scale, inside)
    tl.store(out + half, sine * scale, inside)


def rope(call: RopeCall) -> Tensor:
    """Compute the rotations, in one launch."""
    batch, half = call.frequencies.shape
    out = call.frequencies.new_empty((batch, call.tokens, 2, half), dtype=torch.float32)
    size = batch * call.tokens * half
    launch(rope_angles, (blocks(size, _BLOCK),))(
        out=out,
        lengths=call.lengths,
        shifts=call.shifts,
        frequencies=call.frequencies,
        stride=call.frequencies.stride(0),
        tokens=call.tokens,
        half=half,
        size=size,
        scale=call.scale,
        BLOCK=_BLOCK,
        num_warps=4,
    )
    return out


@triton.jit(do_not_specialize=["tokens", "size", "period"], do_not_specialize_on_alignment=["lengths"])
def gains_of_positions(
    out: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    size: tl.tensor,
    beta: tl.tensor,
    period: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """lengths: (batch,). Writes `out` (batch, tokens). A program takes BLOCK of its `size` entries."""
    wait_for_inputs(DEPENDENT)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    position = tl.maximum(tl.load(lengths + index // tokens, index < size, 0), 0) + index % tokens
    tl.store(out + index, 1.0 + beta * tl.log((1 + position // period).to(tl.float32)), index < size)


def query_gains(lengths: Tensor, tokens: int, beta: float, period: int) -> Tensor:
    """Compute the queries' gains, in one launch."""
    out = lengths.new_empty((len(lengths), tokens, 1), dtype=torch.float32)
    launch(gains_of_positions, (blocks(out.numel(), _BLOCK),))(
        out=out, lengths=lengths, tokens=tokens, size=out.numel(), beta=float(beta), period=period, BLOCK=_BLOCK
    )
    return out
