"""The matrix-vector kernel: norm, projections and epilogue of up to 16 rows, in one pass over the weights."""

import triton
import triton.language as tl

from fastdecode.kernels.addresses import expert_tables, pointer_at
from fastdecode.kernels.common import as_mask, load_wide, pick, prefetch_span, wait_for_inputs
from fastdecode.kernels.linear_epilogue import finish, locate
from fastdecode.kernels.linear_prefetch import prefetch_tile
from fastdecode.kernels.linear_window import convolve, find_window, prefetch_window
from fastdecode.kernels.norm import moments, norm_scales
from fastdecode.kernels.packed_row import by_position, run_columns, run_sums
from fastdecode.kernels.packing import load_tile

FUSED_ROWS = 16  # the most rows of x that the kernel takes


@triton.jit
def _fold(tile: tl.tensor) -> tl.tensor:
    """Sum each run of 8 columns. One thread loaded the run, so this is free of communication and saves registers."""
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 8, 8)), 2)


@triton.jit
def _row_sums(sums: tl.tensor) -> tl.tensor:
    """Sum each row of folded columns: within 32 columns, then within 64, and then across those.

    A tile of codes is loaded by groups of 32 or 64 columns, which can put other rows between the threads that hold one
    row. Triton 3.6 adds the wrong threads' values if it has to sum across such a gap at once.
    """
    if sums.shape[1] >= 8:
        sums = tl.sum(tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 8, 2, 4)), 3), 2)
    return tl.sum(sums, 1)


@triton.jit
def _accumulate(sums: tl.tensor, inputs: tl.tensor, tile: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    if inputs.shape[0] == 1:
        sums += _fold(tile.to(tl.float32) * inputs.to(tl.float32))
    else:
        sums = tl.dot(inputs.to(OPERAND), tl.trans(tile.to(OPERAND)), sums, input_precision="ieee")
    return sums


@triton.jit
def _inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(_row_sums(squares)[:, None] / WIDTH + eps)


@triton.jit(do_not_specialize=["rows", "steps", "slot_count", "prefetching", "constant_weights"])
def linear_fused(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tuple,
    tables: tl.tuple,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    biases: tl.tuple,
    bias_strides: tl.tuple,
    scales: tl.tuple,
    gains: tl.tensor,
    residual: tl.tensor,
    ids: tl.tensor,
    addresses: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    tap_bias: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    x_stride: tl.tensor,
    sizes: tl.tuple,
    width: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    eps: tl.tensor,
    code_mask: tl.tensor,
    prefetching: tl.tensor,
    constant_weights: tl.tensor,
    WINDOW: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    NORM: tl.constexpr,
    CENTER: tl.constexpr,
    FACTOR: tl.constexpr,
    OFFSET: tl.constexpr,
    PACKING: tl.constexpr,
    OPERAND: tl.constexpr,
    SECOND_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    COPIES: tl.constexpr,
    ADDRESSES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BIAS_PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    STAGES: tl.constexpr,
    PRELOAD: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Normalise a few rows, project them and apply the epilogue.

    x: (rows, GROUPS·GROUP_WIDTH). weights: each (size, the same). Writes `out`, whose rows lie `width` apart.

    A program owns BLOCK_OUT rows of a weight and walks along them BLOCK_IN columns at a time, never across the end
    of a norm's group. One row of x is multiplied on the FMA units, and more on the tensor cores.

    NORM is "none", "before" or "after". With "after" the inverse RMS multiplies each group's sums and not x: the
    squares are summed on the way, and the weights start to stream without waiting for a pass over x.

    With `code_mask`, one row of x is multiplied by packed weights as in `packed_row.run_sums`.

    If GATED, the second weight is read from its SECOND_ROW on. With `ids`, the weight is a stack of EXPERTS matrices,
    and the grid's second axis counts single rows of `out`, each with its own matrix; COPIES of them share a row of x.
    With `addresses`, (EXPERTS, ADDRESSES) as in `addresses.Table`, the weight is only the first expert's.

    With `window`, one row's results go through `linear_window.convolve`, which mutates that. WINDOW has its sizes.

    Under dependent launch, the first `prefetching` programs prefetch plain weights while the kernel before still runs.
    With PRELOAD and `constant_weights`, every program loads its first tile then instead.
    """
    WIDTH: tl.constexpr = GROUPS * GROUP_WIDTH
    TILES: tl.constexpr = (GROUP_WIDTH + BLOCK_IN - 1) // BLOCK_IN
    EVICTION: tl.constexpr = "evict_first" if STAGES == 1 else ""  # read once, so they shouldn't push x out of cache
    MOMENTS_BLOCK: tl.constexpr = BLOCK_IN if BLOCK_ROWS == 1 else 128
    part, size, offset, block = locate(tl.program_id(0), sizes, BLOCK_OUT)
    outputs = block * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    first_row = block.to(tl.int64) * BLOCK_OUT
    owned_rows = BLOCK_OUT if WHOLE_BLOCKS else tl.minimum(size - block * BLOCK_OUT, BLOCK_OUT)
    owned = (outputs[:, None] < size) | WHOLE_BLOCKS
    weight = pick(weights, part)
    PREFETCH: tl.constexpr = DEPENDENT and PACKING == "plain" and ids is None and not PRELOAD
    if DEPENDENT and norm_weight is not None:
        prefetch_span(norm_weight, tl.where(tl.program_id(0) == 0, WIDTH, 0))
    if PREFETCH:
        fetched_rows = tl.where(tl.program_id(0) < prefetching, owned_rows, 0)
        prefetch_tile(weight, first_row, fetched_rows, 0, WIDTH, BLOCK_OUT, BLOCK_IN)
        if GATED:
            prefetch_tile(weights[1], first_row + SECOND_ROW, fetched_rows, 0, WIDTH, BLOCK_OUT, BLOCK_IN)
    if PRELOAD:
        tl.static_assert(PACKING == "plain" and ids is None and not GATED and GROUP_WIDTH % BLOCK_IN == 0)
        cells = (first_row + tl.arange(0, BLOCK_OUT)[:, None]) * WIDTH + tl.arange(0, BLOCK_IN)[None, :]
        held = tl.load(weight + cells, owned & as_mask(constant_weights > 0), 0.0, eviction_policy=EVICTION)
    wait_for_inputs(DEPENDENT)
    if PRELOAD:
        held = tl.load(weight + cells, owned & as_mask(constant_weights == 0), held, eviction_policy=EVICTION)
    if PREFETCH and WIDTH > 2 * BLOCK_IN:  # keeps the memory busy while the first tile is read from the cache
        prefetch_tile(weight, first_row, fetched_rows, BLOCK_IN, WIDTH, BLOCK_OUT, BLOCK_IN)
        if GATED:
            prefetch_tile(weights[1], first_row + SECOND_ROW, fetched_rows, BLOCK_IN, WIDTH, BLOCK_OUT, BLOCK_IN)
    if window is not None:
        slot, real = find_window(counts, slots, slot_count)
        if DEPENDENT:
            prefetch_window(window, taps, tap_bias, slots, slot_count, WINDOW[1] * WINDOW[2], WINDOW[1])
    if ids is not None:
        pair = tl.program_id(1).to(tl.int64)
        expert = tl.minimum(tl.maximum(tl.load(ids + pair), 0), EXPERTS - 1).to(tl.int64)
        if addresses is None:
            first_row += expert * (size + SECOND_ROW)
        else:
            weight = pointer_at(addresses + expert * ADDRESSES, weight, ALIGNMENT)
            weights = (weight, weight)
            if tables is not None:
                tables = expert_tables(addresses + expert * ADDRESSES, tables, ALIGNMENT)
        x += pair // COPIES * x_stride
        out += pair * width
    own = first_row + tl.arange(0, BLOCK_OUT)[:, None]
    row = tl.arange(0, BLOCK_ROWS).to(tl.int64)[:, None]
    present = (row < rows) | (BLOCK_ROWS == 1)
    x += row * x_stride

    if code_mask is not None:
        zeros = tl.zeros((BLOCK_OUT, BLOCK_IN // run_columns(PACKING)), tl.float32)
    elif BLOCK_ROWS == 1:
        zeros = tl.zeros((BLOCK_OUT, BLOCK_IN // 8), tl.float32)
    else:
        zeros = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    y = zeros
    multiplier = zeros
    earlier_y = zeros
    earlier_multiplier = zeros
    squares = tl.zeros((BLOCK_ROWS, BLOCK_IN // 8), tl.float32)
    if NORM == "before":
        mean, scale = moments(
            x, gate=None, present=present, eps=eps, WIDTH=GROUP_WIDTH, CENTER=CENTER, BLOCK=MOMENTS_BLOCK
        )

    # One loop over the tiles of all groups, so that its pipeline of loads is filled only once. Its bound is
    # an argument because the assembler spills registers when it unrolls a loop of known length.
    for step in tl.range(steps, num_stages=STAGES):
        first = step // TILES * GROUP_WIDTH
        within = step % TILES * BLOCK_IN + tl.arange(0, BLOCK_IN)[None, :]
        inside = (within < GROUP_WIDTH) | (GROUP_WIDTH % BLOCK_IN == 0)
        columns = first + within
        inputs = tl.load(x + columns, present & inside, 0.0)
        if NORM == "before":
            if GROUPS > 1:  # noqa: SIM102 (decided when compiling, unlike the inner test)
                if (step > 0) & (step % TILES == 0):
                    mean, scale = moments(
                        x + first,
                        gate=None,
                        present=present,
                        eps=eps,
                        WIDTH=GROUP_WIDTH,
                        CENTER=CENTER,
                        BLOCK=MOMENTS_BLOCK,
                    )
            inputs = (inputs.to(tl.float32) - mean) * scale * norm_scales(norm_weight + columns, inside, FACTOR, OFFSET)
            if norm_bias is not None:
                inputs += load_wide(norm_bias + columns, inside)
            inputs = tl.where(inside, inputs, 0.0)
        if NORM == "after":
            inputs = inputs.to(tl.float32)
            squares += _fold(inputs * inputs)
            inputs *= norm_scales(norm_weight + columns, inside, FACTOR, OFFSET)
        start = first + step % TILES * BLOCK_IN
        if code_mask is not None:
            positions = by_position(inputs, PACKING)
            y += run_sums(
                positions,
                weight,
                tables,
                part=part,
                first_row=first_row,
                owned=owned_rows,
                start=start,
                code_mask=code_mask,
                ROWS=BLOCK_OUT,
                WIDTH=WIDTH,
                PACKING=PACKING,
                OVERHANGS=GROUP_WIDTH % BLOCK_IN != 0,
            )
            if GATED:
                multiplier += run_sums(
                    positions,
                    weights[1],
                    tables,
                    part=part + 1,
                    first_row=first_row + SECOND_ROW,
                    owned=owned_rows,
                    start=start,
                    code_mask=code_mask,
                    ROWS=BLOCK_OUT,
                    WIDTH=WIDTH,
                    PACKING=PACKING,
                    OVERHANGS=GROUP_WIDTH % BLOCK_IN != 0,
                )
        elif PRELOAD:
            y = _accumulate(y, inputs, held, OPERAND)
            more = owned & as_mask(step + 1 < steps)
            held = tl.load(weight + own * WIDTH + columns + BLOCK_IN, more, 0.0, eviction_policy=EVICTION)
        else:
            if PACKING == "plain":
                tile = tl.load(weight + own * WIDTH + columns, owned & inside, 0.0, eviction_policy=EVICTION)
            else:
                tile = load_tile(
                    weight,
                    tables,
                    part=part,
                    rows=own,
                    owned=owned,
                    start=start,
                    WIDTH=WIDTH,
                    PACKING=PACKING,
                    COLUMNS=BLOCK_IN,
                )
            y = _accumulate(y, inputs, tile, OPERAND)
            if GATED:
                if PACKING == "plain":
                    pointers = weights[1] + (own + SECOND_ROW) * WIDTH + columns
                    tile = tl.load(pointers, owned & inside, 0.0, eviction_policy=EVICTION)
                else:
                    tile = load_tile(
                        weights[1],
                        tables,
                        part=part + 1,
                        rows=own + SECOND_ROW,
                        owned=owned,
                        start=start,
                        WIDTH=WIDTH,
                        PACKING=PACKING,
                        COLUMNS=BLOCK_IN,
                    )
                multiplier = _accumulate(multiplier, inputs, tile, OPERAND)
        if NORM == "after" and GROUPS > 1:  # noqa: SIM102
            if step % TILES == TILES - 1:
                group_scale = _inverse_rms(squares, eps, GROUP_WIDTH)
                earlier_y += y * group_scale
                earlier_multiplier += multiplier * group_scale
                y = zeros
                multiplier = zeros
                squares = tl.zeros_like(squares)

    if NORM == "after" and GROUPS > 1:
        y = earlier_y
        multiplier = earlier_multiplier
    if BLOCK_ROWS == 1:
        y = _row_sums(y)[None, :]
        multiplier = _row_sums(multiplier)[None, :]
    if NORM == "after" and GROUPS == 1:
        scale = _inverse_rms(squares, eps, GROUP_WIDTH)
        y *= scale
        multiplier *= scale
    kept = present & (outputs[None, :] < size)
    y = finish(
        y=y,
        multiplier=multiplier,
        biases=biases,
        bias_strides=bias_strides,
        scales=scales,
        gains=gains,
        residual=residual,
        part=part,
        row=row,
        columns=outputs[None, :],
        offset=offset,
        width=width,
        inside=kept,
        BIAS_PARTS=BIAS_PARTS,
        ACTIVATION=ACTIVATION,
        GATED=GATED,
    )
    if window is not None:  # noqa: SIM102
        if (first_row + BLOCK_OUT > WINDOW[0]) & (first_row < WINDOW[0] + WINDOW[1]):
            y = y.to(out.dtype.element_ty).to(tl.float32)  # as a convolution of its own would get it
            y = convolve(y, outputs[None, :], window, taps, tap_bias, slot, real, WINDOW[0], WINDOW[1], WINDOW[2])
    tl.store(out + row * width + offset + outputs[None, :], y, kept)
