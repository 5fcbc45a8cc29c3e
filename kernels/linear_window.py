"""The causal convolution of one token, at the end of the projection that gives its input.

Each channel belongs to one program of the projection, so that program can shift the channel's window without a race.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import as_mask, load_wide, prefetch_span, real_tokens, silu
from fastdecode.kernels.slots import find_slot


class Window(NamedTuple):
    """The convolution's arguments in `fastdecode.ops.joined.linear_conv`."""

    state: Tensor
    weight: Tensor
    bias: Tensor | None
    counts: Tensor | None
    slots: Tensor | None
    first: int


def window_arguments(window: Window | None) -> dict[str, object]:
    """The arguments that `linear_fused` passes on to the functions below."""
    if window is None:
        return dict.fromkeys(("window", "taps", "tap_bias", "counts", "slots", "slot_count", "WINDOW"))
    slot_count, taps, channels = window.state.shape
    return {
        "window": window.state,
        "taps": window.weight,
        "tap_bias": window.bias,
        "counts": window.counts,
        "slots": window.slots,
        "slot_count": slot_count,
        "WINDOW": (window.first, channels, taps),
    }


@triton.jit
def prefetch_window(
    window: tl.tensor,
    taps: tl.tensor,
    tap_bias: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Prefetch, in one program, all that `convolve` reads. Otherwise every program would end by waiting for memory."""
    if tl.program_id(0) == 0:
        slot, skipped = find_slot(slots, tl.full((), 0, tl.int64), slot_count)
        prefetch_span(window + slot * SIZE, tl.where(skipped, 0, SIZE))
        prefetch_span(taps, SIZE)
        if tap_bias is not None:
            prefetch_span(tap_bias, CHANNELS)


@triton.jit
def convolve(
    y: tl.tensor,
    outputs: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    tap_bias: tl.tensor,
    slot: tl.tensor,
    real: tl.tensor,
    FIRST: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Convolve those results in y (1, any) whose `outputs` are channels, and move them into the window."""
    channels = outputs - FIRST
    inside = (channels >= 0) & (channels < CHANNELS)
    age = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    kept = inside & as_mask(real) & (age < TAPS)
    window += (slot * TAPS + age) * CHANNELS + channels
    latest = tl.where(age == TAPS - 1, y, load_wide(window + CHANNELS, kept & (age < TAPS - 1)))
    result = tl.sum(latest * load_wide(taps + channels * TAPS + age, kept), 0, keep_dims=True)
    if tap_bias is not None:
        result += load_wide(tap_bias + channels, inside)
    tl.debug_barrier()  # every thread has read the old window before any overwrites it
    tl.store(window, latest, kept)
    return tl.where(inside, tl.where(real, silu(result), 0.0), y)


@triton.jit
def find_window(counts: tl.tensor, slots: tl.tensor, slot_count: tl.tensor) -> tl.tuple:
    """The slot of the batch's only row, and whether that row is to be convolved."""
    row = tl.full((), 0, tl.int64)
    slot, skipped = find_slot(slots, row, slot_count)
    return slot, (real_tokens(counts, row, 1) > 0) & ~skipped
