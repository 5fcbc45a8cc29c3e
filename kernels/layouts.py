"""Decodes the codes and scales of the formats in `fastdecode.quantization.grouped` and `.fp4`.

FP8 and FP4 numbers are read by moving their bits into an fp16 number, which is exact and works on every GPU. That
leaves them too small by a power of two, which the scales make up for.
"""

import triton
import triton.language as tl

from fastdecode.kernels.common import pick

_E4M3_FACTOR = tl.constexpr(2.0**8)
_E2M1_FACTOR = tl.constexpr(2.0**14)


@triton.constexpr_function
def layout_of(name: str) -> str:
    """The packing of the format with this name, such as "zero4/128", if it is one of this file's. Otherwise ""."""
    packing = name.partition("/")[0]
    return packing if packing in ("zero4", "zero8", "fp8", "fp4") else ""


@triton.constexpr_function
def _group_of(name: str) -> int:
    """The columns that share a scale, or 0 if the name doesn't limit them."""
    group = name.partition("/")[2]
    return int(group) if group.isdigit() else 0


@triton.jit
def _from_half(bits: tl.tensor) -> tl.tensor:
    """The fp16 number in the low 16 bits, as fp32."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def group_scales(
    tables: tl.tuple,
    part: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    """The scales at these rows, counted from `first_row`, and columns. Also the zero points, as integers."""
    GROUP: tl.constexpr = _group_of(PACKING)
    GROUPS: tl.constexpr = ((WIDTH + 63) // 64 * 64 + GROUP - 1) // GROUP if GROUP > 0 else 1
    index = rows * GROUPS
    if GROUPS > 1:
        index += columns // GROUP
    scales = tl.load(pick(tables[0], part) + first_row * GROUPS + index, mask, 0.0)
    words = scales.to(tl.int32, bitcast=True)
    if layout_of(PACKING) != "fp8":
        scales = (words & -256).to(tl.float32, bitcast=True)
    return scales, words & 255


@triton.jit
def fp4_scale(code: tl.tensor, outer: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """FACTOR times the scale for the e4m3 number in the lowest byte of `code`."""
    return _from_half((code & 127) << 7) * (_E4M3_FACTOR * FACTOR) * outer


@triton.jit
def layout_tile(
    weight: tl.tensor,
    tables: tl.tuple,
    part: tl.tensor,
    rows: tl.tensor,
    owned: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`packing.load_tile` for these layouts, as (rows, runs, columns). Columns stay in their stored order."""
    LAYOUT: tl.constexpr = layout_of(PACKING)
    NIBBLES: tl.constexpr = LAYOUT == "zero4" or LAYOUT == "fp4"
    RUN: tl.constexpr = 32 if NIBBLES or _group_of(PACKING) == 32 else 64
    BYTES: tl.constexpr = RUN // 2 if NIBBLES else RUN
    RUNS: tl.constexpr = (WIDTH + 63) // 64 * 64 // RUN
    run = start // RUN + tl.arange(0, COLUMNS // RUN)[None, :, None]
    rows = rows[:, :, None]
    mask = owned[:, :, None] & (run < RUNS)
    index = rows * RUNS + run
    codes = tl.load(weight + index * BYTES + tl.arange(0, BYTES)[None, None, :], mask, 0)
    if LAYOUT == "fp4":
        outer = tl.load(pick(tables[1], part) + rows, owned[:, :, None], 0.0)
        pairs = pick(tables[0], part) + 2 * index
        first = fp4_scale(tl.load(pairs, mask, 0).to(tl.int32), outer, _E2M1_FACTOR)
        second = fp4_scale(tl.load(pairs + 1, mask, 0).to(tl.int32), outer, _E2M1_FACTOR)
        scales = tl.where(tl.arange(0, RUN)[None, None, :] < RUN // 2, first, second)
        codes = codes.to(tl.int16)
        values = _from_half((tl.interleave(codes << 12, codes << 8) >> 3) & -0x7200) * scales  # 0x8E00
    else:
        scales, zeros = group_scales(
            tables, part, 0, tl.broadcast_to(rows, index.shape), run * RUN, mask, WIDTH, PACKING
        )
        if LAYOUT == "fp8":
            signed = codes.to(tl.int8, bitcast=True).to(tl.int16)
            values = _from_half((signed << 7) & -0x4080) * (scales * _E4M3_FACTOR)  # 0xBF80
        else:
            if NIBBLES:
                codes = tl.interleave(codes & 15, codes >> 4)
            # The bits of 2²³ + code and of 2²³ + zero, as in `packing._as_float`.
            raised = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
            values = (raised - (zeros | 0x4B000000).to(tl.float32, bitcast=True)) * scales
    return values
