"""Finds the lowest score that top-k and top-p keep, by search and without sorting."""

import triton
import triton.language as tl

from fastdecode.kernels.common import LOG2_E, wait_for_inputs

SEGMENT = tl.constexpr(128)  # adjacent tokens, of which `pick_scan` keeps the largest score and the total weight
INFINITY = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(3.4028234e38)
_RANGE = tl.constexpr(87.0)  # a token this many temperatures below the peak has no weight in fp32
_HALVINGS = tl.constexpr(14)
_PIVOTS = tl.constexpr(8)


@triton.jit
def weight_of(scores: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """A token's probability relative to that of the best token."""
    return tl.exp2((scores - peak) * tl.minimum(1 / temperature * LOG2_E, _LARGEST))


@triton.jit
def _bound(
    peaks: tl.tensor, masses: tl.tensor, low: tl.tensor, temperature: tl.tensor, wanted: tl.tensor, counted: tl.tensor
) -> tl.tensor:
    """A lower bound on the cut: the scores from it up are at least `wanted` tokens if `counted`, or else weigh that.

    It is found from the segments' peaks and masses alone. If they give none, it is `low`.
    """
    peak = tl.max(peaks)
    high = peak
    least = weight_of(peaks, peak, temperature)
    for _ in range(_HALVINGS):
        middle = 0.5 * low + 0.5 * high
        certain = tl.maximum(least, masses - (SEGMENT - 1) * weight_of(middle, peak, temperature))
        enough = tl.sum(tl.where(peaks >= middle, tl.where(counted, 1.0, certain), 0.0)) >= wanted
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle)
    return low


@triton.jit
def _append(into: tl.tensor, count: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Add the chosen values to a list of `count`, and return its new length.

    The barriers let `values` come from the same list, and let any thread read it afterwards.
    """
    ones = chosen.to(tl.int32)
    places = count + tl.cumsum(ones, 0) - 1
    tl.debug_barrier()
    tl.store(into + places, values, chosen)
    tl.debug_barrier()
    return count + tl.sum(ones)


@triton.jit
def _select(
    candidates: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    counted: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest candidate from which up there are `wanted` of them if `counted`, and that much weight otherwise.

    Failing that, `low`. A round measures evenly spaced candidates as pivots, and keeps only those that lie strictly
    between the two nearest to the answer, which is about a quarter of the list.
    """
    high = tl.full((), INFINITY, tl.float32)
    above = tl.zeros((), tl.float32)  # the measure of the candidates from `high` up, which have left the list
    while count > 0:
        pivots = tl.load(candidates + (2 * tl.arange(0, _PIVOTS)[:, None] + 1) * count // (2 * _PIVOTS))
        sums = tl.zeros((_PIVOTS, TILE), tl.float32)
        places = tl.arange(0, TILE)[None, :]
        coming = tl.load(candidates + places, places < count, -INFINITY)
        for _ in range(0, count, TILE):
            some = coming
            places += TILE
            coming = tl.load(candidates + places, places < count, -INFINITY)  # in flight while `some` is measured
            sums += tl.where(some >= pivots, tl.where(counted, 1.0, weight_of(some, peak, temperature)), 0.0)
        totals = above + tl.sum(sums, 1, keep_dims=True)
        enough = totals >= wanted
        low = tl.max(tl.where(enough, pivots, low))
        high = tl.min(tl.where(enough, high, pivots))
        above = tl.max(tl.where(enough, above, totals))
        left = tl.zeros((), tl.int32)
        for start in range(0, count, TILE):
            lanes = start + tl.arange(0, TILE)
            values = tl.load(candidates + lanes, lanes < count, -INFINITY)
            left = _append(candidates, left, values, (values > low) & (values < high))
        count = left
    return low


@triton.jit(do_not_specialize=["settings_stride"], do_not_specialize_on_alignment=["active", "settings"])
def pick_cut(
    cuts: tl.tensor,
    scores: tl.tensor,
    segment_peaks: tl.tensor,
    segment_masses: tl.tensor,
    live: tl.tensor,
    candidates: tl.tensor,
    active: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    SEGMENTS: tl.constexpr,
    ALL_SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHTLESS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Writes each sampled row's peak and lowest kept score to `cuts` (rows, 2).

    scores: (rows, SEGMENTS·SEGMENT), and `candidates` is scratch of that shape. segment_peaks, segment_masses:
    (rows, SEGMENTS), and `live` is scratch of that shape.

    A program takes one row. It bounds the cut from the segments, reads only those that reach the bound, and searches
    a list of their scores that do. Top-k thus reads about k segments. A row with neither cut reads none.

    Scores too low to have any weight are cut as well, unless WEIGHTLESS asks to keep those that the settings keep.
    """
    wait_for_inputs(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    settings += row * settings_stride
    temperature = tl.load(settings)
    if (tl.load(active + row) > 0) & (temperature > 0):
        scores += row * SEGMENTS * SEGMENT
        candidates += row * SEGMENTS * SEGMENT
        live += row * SEGMENTS
        segments = tl.arange(0, ALL_SEGMENTS)
        peaks = tl.load(segment_peaks + row * SEGMENTS + segments, segments < SEGMENTS, -INFINITY)
        peak = tl.max(peaks)
        floor = tl.maximum(peak - _RANGE * temperature, -_LARGEST)
        top_k = tl.load(settings + 1)
        top_p = tl.load(settings + 2)
        has_k = (top_k >= 1) & (top_k < SEGMENTS * SEGMENT)
        has_p = top_p < 1
        if WEIGHTLESS:  # top-p never keeps them
            finite = peaks > -INFINITY
            peaks_suffice = has_k & (tl.sum(tl.where(finite, 1.0, 0.0)) >= top_k)
            lowest = tl.where(peaks_suffice, tl.min(tl.where(finite, peaks, INFINITY)), -_LARGEST)
            floor = tl.where(has_p, floor, lowest)
        if (has_k | has_p) & (tl.abs(peak) < INFINITY):
            masses = tl.load(segment_masses + row * SEGMENTS + segments, segments < SEGMENTS, 0.0)
            # The selection keeps the product from fusing into the sum, which would give each thread its own rounding.
            masses = tl.where(peaks >= floor, masses * weight_of(peaks, peak, temperature), 0.0)
            total = tl.sum(masses)
            if SEGMENTS * SEGMENT > TILE:
                floor = _bound(peaks, masses, floor, temperature, tl.where(has_k, top_k, top_p * total), has_k)
            reached = _append(live, tl.zeros((), tl.int32), segments, peaks >= floor) * SEGMENT
            for stage in range(tl.where(has_k, 0, 1), tl.where(has_p, 2, 1)):  # top-k, and then top-p
                count = tl.zeros((), tl.int32)
                mass = tl.zeros((), tl.float32)
                for start in range(0, reached, TILE):
                    lanes = start + tl.arange(0, TILE)
                    segment = tl.load(live + lanes // SEGMENT, lanes < reached, 0)
                    values = tl.load(scores + segment * SEGMENT + lanes % SEGMENT, lanes < reached, -INFINITY)
                    mass += tl.sum(tl.where(values >= floor, weight_of(values, peak, temperature), 0.0))
                    count = _append(candidates, count, values, values >= floor)
                counted = tl.zeros((), tl.int32) == stage
                wanted = tl.where(counted, top_k, top_p * tl.where(has_k, mass, total))
                floor = _select(candidates, count, floor, peak, temperature, wanted, counted, TILE)
        tl.store(cuts + 2 * row, peak)
        tl.store(cuts + 2 * row + 1, floor)
