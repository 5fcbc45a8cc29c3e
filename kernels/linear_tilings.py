"""The ways to launch `linear_fused` for a shape. The first of each list is the default, and tuning tries the rest."""

import functools
from typing import NamedTuple

from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded
from fastdecode.kernels.packed_row import run_columns
from fastdecode.kernels.packing import SMALLEST_TILE
from fastdecode.quantization.weight import Format


class Tiling(NamedTuple):
    """How `linear_fused` is launched. Among the tuner's candidates, None stands for the unfused path."""

    outputs: int
    inputs: int
    warps: int
    stages: int
    words: bool = False  # whether one row is multiplied by whole words of codes
    norm_first: bool = False  # whether the norm is a launch of its own, which the programs then don't repeat
    preloads: bool = False  # whether a program may load its first tile before the kernel before it has finished


@functools.cache
def packed_tilings(*, outputs: int, group_width: int, streams: int, rows: int, processors: int) -> tuple[Tiling, ...]:
    """The tilings for packed weights. A 16-byte load unpacks to up to 32 values, so fewer loads are in flight."""
    if rows > 1:
        return tuple(Tiling(32, padded(group_width, SMALLEST_TILE, 128), 4, stages) for stages in (3, 5))
    columns = padded(group_width, SMALLEST_TILE, 1024)
    heights = (8, 4) if outputs * streams >= 16 * processors else (4, 8)
    return tuple(Tiling(height // streams, columns, padded(height * columns // 2048), 1) for height in heights)


@functools.cache
def word_tilings(*, outputs: int, group_width: int, streams: int, form: Format, processors: int) -> tuple[Tiling, ...]:
    """The tilings for one row and packed weights: none if the width would leave over a quarter of a warp idle."""
    span = 32 * run_columns(form.packing)  # the columns that one warp takes
    for warps in (4, 2, 1):
        columns = warps * span
        if 4 * group_width >= 3 * columns * blocks(group_width, columns):
            heights = (8, 4) if outputs * streams * warps >= 64 * processors else (4, 8)
            if form.looks_up_codes:  # each code that is being looked up takes registers
                heights = (4, 2)
            return tuple(Tiling(height // streams, columns, warps, 1, words=True) for height in heights)
    return ()


@functools.cache
def vector_tilings(*, outputs: int, group_width: int, streams: int, item: int, processors: int) -> tuple[Tiling, ...]:
    """The tilings for one row. A program has 16 KB of weights in flight: eight 16-byte loads in 128 threads each."""
    lanes = 32 * 16 // item  # the columns that one warp loads at once
    widest = padded(group_width, least=lanes)
    rows, columns = 8 // streams, min(4 * lanes, widest)
    while rows > 1 and outputs < 3 * processors * rows:
        rows, columns = rows // 2, min(2 * columns, widest, 16 * lanes)
    warps = min(4, columns // lanes)
    wider = min(2 * columns, widest)
    return (
        Tiling(rows, columns, warps, 1),
        Tiling(max(1, rows // 2), wider, min(8, wider // lanes), 1),
        Tiling(rows, min(columns, 2 * lanes), min(warps, 2), 4),
    )


@functools.cache
def matrix_tilings(
    *, outputs: int, group_width: int, streams: int, item: int, x_item: int, processors: int
) -> tuple[Tiling, ...]:
    """The tilings for 2 to 16 rows. Up to 16 KB of weights a stage keeps the stages within any card's shared memory.

    Every warp holds the whole tile of x, and normalises it. At 512 bytes a row that takes 64 of a thread's registers.
    """

    def tiling(rows: int) -> Tiling:
        most = min(256 // streams, 8192 // (rows * streams)) if item == 2 else 32  # fp32 products are held in registers
        columns = padded(group_width, least=2 * SMALLEST_DOT, most=min(most, 512 // x_item))
        if x_item <= item:
            return Tiling(rows, columns, 4, 4)
        # A wider x takes more of the shared memory, which leaves room for up to 32 KB of weights in flight.
        return Tiling(rows, columns, 4, 3 if rows * streams * columns * item > 8192 else 5)

    # Taller tiles read x less often, but there must be about one for every multiprocessor.
    if outputs * streams >= 128 * processors:
        heights = (64 // streams, 32 // streams)
    else:
        heights = (32, 16) if outputs >= 28 * processors else (16, 32)
    return tuple(map(tiling, heights))


@functools.cache
def hopper_matrix_tilings(*, outputs: int, group_width: int, streams: int, processors: int) -> tuple[Tiling, ...]:
    """The tilings for 2 to 16 rows in half precision, with sm_90's larger shared memory.

    A weight that gives each multiprocessor about one program needs a deep pipeline, to have enough loads in flight.
    """

    def tiling(rows: int, columns: int, stages: int) -> Tiling:
        return Tiling(rows // streams, padded(group_width, least=2 * SMALLEST_DOT, most=columns), 4, stages)

    if outputs * streams <= 32 * processors:
        return tiling(32, 256, 6), tiling(64, 256, 4)
    if outputs * streams < 64 * processors:
        return tiling(32, 256, 4), tiling(64, 128, 4)
    return tiling(64, 128, 4), tiling(128, 128, 3)


@functools.cache
def hopper_vector_tiling(*, outputs: int, group_width: int, streams: int, item: int, processors: int) -> Tiling:
    """The tiling for one row on sm_90. It is not tuned: kernels overlap there, so it was chosen on whole steps.

    Short programs with 8 KB of weights in flight leave the shortest tail. A weight that one wave of programs with 16 KB
    covers has no tail to shorten, and gains more from loading early.
    """
    wide = 4096 // item  # columns
    if streams == 1 and group_width % wide == 0 and outputs <= 16 * processors:
        return Tiling(4, wide, 4, 1, preloads=True)
    if 10 * group_width >= 9 * wide * blocks(group_width, wide):
        return Tiling(2 // streams, wide, 4, 1)
    columns = padded(group_width, least=wide // 8, most=wide // 2)
    return Tiling(4 // streams, columns, columns * item // 512, 1)
