"""One row of inputs times a tile of a packed weight, without forming the weight's values.

A *run* is the 16 bytes of codes that a thread loads at once, as four 32-bit words. Its codes share a scale, or in FP4
two. A thread holds the same run of every row of the tile, so it keeps its inputs for all of them, and scales only sums.
"""

import triton
import triton.language as tl

from fastdecode.kernels.common import pick
from fastdecode.kernels.layouts import fp4_scale, group_scales, layout_of
from fastdecode.kernels.packing import block_scales, is_affine

# An FP8 or FP4 code is read by moving its bits into an fp32 number, which is exact but 2¹²⁰ or 2¹²⁶ times too small,
# and may be subnormal. The inputs make up for most of that, so they must be below 2³⁸, and the scales for the rest.
_INPUT_FACTOR = tl.constexpr(2.0**90)
_FP8_FACTOR = tl.constexpr(2.0**30)
_FP4_FACTOR = tl.constexpr(2.0**36)


@triton.constexpr_function
def run_columns(packing: str) -> int:
    return 16 if packing.partition("/")[0] in ("int8", "zero8", "fp8") else 32


def largest_code(packing: str) -> int:
    return 255 if run_columns(packing) == 16 else 15


@triton.jit
def _deal(row: tl.tensor) -> tl.tuple:
    """Split the columns into the even ones and the odd ones."""
    return tl.split(tl.reshape(row, (1, row.shape[1] // 2, 2)))


@triton.jit
def by_position(inputs: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """Cut (1, columns) inputs into one (1, words) for each code of a word, from its lowest bits to its highest."""
    inputs = inputs.to(tl.float32)
    if PACKING == "fp4" or layout_of(PACKING) == "fp8":
        inputs *= _INPUT_FACTOR
    even, odd = _deal(inputs)
    x0, x2 = _deal(even)
    x1, x3 = _deal(odd)
    if run_columns(PACKING) == 16:
        positions = (x0, x1, x2, x3)
    else:
        x0, x4 = _deal(x0)
        x1, x5 = _deal(x1)
        x2, x6 = _deal(x2)
        x3, x7 = _deal(x3)
        HIGH_FIRST: tl.constexpr = PACKING == "table4" or PACKING == "nested4"
        positions = (x1, x0, x3, x2, x5, x4, x7, x6) if HIGH_FIRST else (x0, x1, x2, x3, x4, x5, x6, x7)
    return positions


@triton.jit
def _code(
    words: tl.tensor, levels: tl.tensor, code_mask: tl.tensor, FIRST_BIT: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    """What one code of each word stands for, in fp32 and not yet scaled."""
    if PACKING == "fp4":
        # A product makes two copies of a code: one for the sign, and one for the rest. Two codes share the first mask.
        PLACE: tl.constexpr = FIRST_BIT % 8
        pair = (words >> (FIRST_BIT & 8)) & (0x000F000F << PLACE)
        bits = (pair * (0x10400000 >> (PLACE + (FIRST_BIT & 16)))) & -0x7E400000  # 0x81C00000
        code = bits.to(tl.float32, bitcast=True)
    elif layout_of(PACKING) == "fp8":
        code = ((words << (24 - FIRST_BIT) >> 4) & -0x78100000).to(tl.float32, bitcast=True)  # 0x87F00000
    elif levels is None:
        # The code stays where it is in its half of the word, under an exponent that makes its last bit worth 1.
        SHIFT: tl.constexpr = FIRST_BIT % 16
        bits = (words >> (FIRST_BIT - SHIFT)) & (code_mask << SHIFT) | ((127 + 23 - SHIFT) << 23)
        code = bits.to(tl.float32, bitcast=True) - (1 << (23 - SHIFT))
    else:
        code = tl.load(levels + ((words >> FIRST_BIT) & code_mask))
    return code


@triton.jit
def _sum_runs(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 4)), 2)


@triton.jit
def run_sums(
    inputs: tl.tuple,
    weight: tl.tensor,
    tables: tl.tuple,
    part: tl.tensor,
    first_row: tl.tensor,
    owned: tl.tensor,
    start: tl.tensor,
    code_mask: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    OVERHANGS: tl.constexpr,
) -> tl.tensor:
    """(ROWS, runs) sums of values times `inputs`, which come from `by_position` and are 0 past the width.

    The tile has `owned` real rows from `first_row` (64-bit) on, and starts at column `start`, a multiple of 64.
    `code_mask` is the `largest_code`. As a constant it would cost each code another instruction, because one
    instruction holds only one constant. Loads have a single axis, which leaves Triton only one way to share them out.
    """
    CODES: tl.constexpr = len(inputs)  # in a word
    RUNS: tl.constexpr = inputs[0].shape[1] // 4
    ROW_RUNS: tl.constexpr = (WIDTH + 63) // 64 * 64 // (4 * CODES)
    first_run = first_row * ROW_RUNS + start // (4 * CODES)
    runs_left = ROW_RUNS - start // (4 * CODES)

    row = tl.arange(0, ROWS * RUNS * 4) // (RUNS * 4)
    word = tl.arange(0, ROWS * RUNS * 4) % (RUNS * 4)
    mask = (row < owned) & ((word < 4 * runs_left) | (not OVERHANGS))
    pointers = weight.to(tl.pointer_type(tl.int32)) + 4 * first_run + (row * (4 * ROW_RUNS) + word)
    words = tl.load(pointers, mask, 0, eviction_policy="evict_first")

    row = tl.arange(0, ROWS * RUNS) // RUNS
    run = tl.arange(0, ROWS * RUNS) % RUNS
    mask = (row < owned) & ((run < runs_left) | (not OVERHANGS))
    # If it knew that runs are adjacent, Triton would give a thread several scales, and then have to pass them around.
    columns = start + run * (4 * CODES)
    run = tl.max_contiguous(row * ROW_RUNS + run, 1)
    if is_affine(PACKING):
        SHARING: tl.constexpr = 4 if PACKING == "int8" else 2 if PACKING == "int4_64" else 1  # runs in a group
        pointers = pick(tables[0], part).to(tl.pointer_type(tl.int32)) + first_run // SHARING + run // SHARING
        pairs = tl.reshape(tl.load(pointers, mask, 0), (ROWS, RUNS))
        scales = pairs.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        offsets = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        levels = None
    elif PACKING == "fp4":
        pairs = tl.load(pick(tables[0], part).to(tl.pointer_type(tl.int16)) + first_run + run, mask, 0).to(tl.int32)
        outer = tl.load(pick(tables[1], part) + first_row + row, row < owned, 0.0)
        scales = tl.reshape(fp4_scale(pairs, outer, _FP4_FACTOR), (ROWS, RUNS))
        later_scales = tl.reshape(fp4_scale(pairs >> 8, outer, _FP4_FACTOR), (ROWS, RUNS))
        levels = None
    elif layout_of(PACKING) != "":
        scales, zeros = group_scales(tables, part, first_row, row, columns, mask, WIDTH, PACKING)
        offsets = tl.reshape((8388608.0 - (zeros | 0x4B000000).to(tl.float32, bitcast=True)) * scales, (ROWS, RUNS))
        scales = tl.reshape(scales * _FP8_FACTOR if layout_of(PACKING) == "fp8" else scales, (ROWS, RUNS))
        levels = None
    else:
        elements = (first_run + run) * 32
        scales = block_scales(tables, part=part, elements=elements, mask=mask, NESTED=PACKING == "nested4")
        scales = tl.reshape(scales, (ROWS, RUNS))
        levels = pick(tables[1], part)

    products = tl.reshape(_code(words, levels, code_mask, 0, PACKING), (ROWS, RUNS * 4)) * inputs[0]
    total = inputs[0]
    for position in tl.static_range(1, CODES):
        codes = _code(words, levels, code_mask, position * 32 // CODES, PACKING)
        products += tl.reshape(codes, (ROWS, RUNS * 4)) * inputs[position]
        total += inputs[position]
    if PACKING == "fp4":
        earlier, later = tl.split(tl.sum(tl.reshape(products, (ROWS, RUNS, 2, 2)), 3))
        sums = earlier * scales + later * later_scales
    else:
        sums = _sum_runs(products) * scales
        if levels is None and layout_of(PACKING) != "fp8":
            sums += _sum_runs(total) * offsets
    return sums
