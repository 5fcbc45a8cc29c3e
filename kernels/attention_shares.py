"""Cuts the cached keys of a batch into shares of equal size, and merges the shares' results.

The *list of shares* has each row's shares in turn, oldest keys first. It follows from the rows' lengths, so a long row
gets many shares and a short one a single share. Every program works the list out for itself, which takes less time
than a launch that would store it. Each BLOCK_ROWS rows have a list of their own, along the grid's second axis.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.attention_tiles import NO_SCORE, packed_span
from fastdecode.kernels.common import SMALLEST_DOT, blocks, load_wide, padded, wait_for_inputs
from fastdecode.kernels.launch import launch

_LISTED_ROWS = 256  # rows in one list of shares
_MOST_SHARES = 128  # for one row


@triton.jit
def find_share(
    entry: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    batch: tl.tensor,
    window: tl.tensor,
    wanted: tl.tensor,
    LEAST_TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """The row of the list's `entry`, which of the row's shares that is, and how many it has: 0 past the list's end.

    A share has at most a `wanted`-th of all rows' tiles of keys, or LEAST_TILES. Every row has a share, so the list is
    shorter than `wanted` plus its rows.
    """
    lanes = tl.arange(0, BLOCK_ROWS)
    rows = tl.program_id(1) * BLOCK_ROWS + lanes
    inside = rows < batch
    visible = tl.minimum(tl.load(lengths + rows, inside, 0), window - 1)
    if counts is not None:
        visible = tl.where(tl.load(counts + rows, inside, 0) > 0, visible, 0)
    tiles = tl.where(inside, tl.maximum(tl.cdiv(visible, BLOCK_KEYS), 1), 0)
    shares = tl.cdiv(tiles, tl.maximum(tl.cdiv(tl.sum(tiles), wanted), LEAST_TILES))
    ends = tl.cumsum(shares, 0)
    own = (ends - shares <= entry) & (entry < ends)
    row = tl.sum(tl.where(own, rows, 0)).to(tl.int64)
    return row, entry - tl.sum(tl.where(own, ends - shares, 0)), tl.sum(tl.where(own, shares, 0))


@triton.jit
def keys_of_share(
    share: tl.tensor, shares: tl.tensor, visible: tl.tensor, origin: tl.tensor, BLOCK_KEYS: tl.constexpr
) -> tl.tuple:
    """The begin and end of a share of the `visible` cached keys. Shares meet where the cache's tiles do."""
    first = -visible - ((origin - visible) & (BLOCK_KEYS - 1))
    tiles = tl.cdiv(-first, BLOCK_KEYS)
    size, longer = tiles // shares, tiles % shares  # the first shares get a tile more, since the last has the new keys
    begin = first + (share * size + tl.minimum(share, longer)) * BLOCK_KEYS
    end = begin + (size + (share < longer)) * BLOCK_KEYS
    # This avoids tl.maximum: ptxas 12.8 drops the minus sign when it fuses two of them into one of three operands.
    return tl.where(share == 0, -visible, begin), tl.minimum(end, 0)


@triton.jit
def place_share(
    spans: tl.tensor, row: tl.tensor, entry: tl.tensor, share: tl.tensor, shares: tl.tensor, entries: tl.tensor
) -> tl.tensor:
    """Where a share's result goes: its index in `attention_merge`'s parts, or -1 - row if it is the row's only one.

    A list has room for `entries`. The programs of a row's first share also write the row's `spans`, all alike.
    """
    place = tl.program_id(1) * entries.to(tl.int32) + entry
    tl.store(spans + 2 * row, place, share == 0)
    tl.store(spans + 2 * row + 1, shares, share == 0)
    return tl.where(shares == 1, -1 - row.to(tl.int32), place)


@triton.jit
def store_share(
    running: tl.tuple,
    out: tl.tensor,
    partial: tl.tuple,
    place: tl.tensor,
    query: tl.tensor,
    queries: tl.tensor,
    present: tl.tensor,
    real: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Write a share's softmax to its `place_share`, in `out` (batch, queries, HEAD_DIM) or in `partial`.

    query, present, real: (tile, 1). A query that is present and not real is padding, and gets zeros.
    partial: the `parts`, `log_sums` and `spans` of `attention_merge`.
    """
    maximum, total, mixed = running
    parts, log_sums, _ = partial
    channels = tl.arange(0, mixed.shape[1])[None, :]
    inside = present & (channels < HEAD_DIM)
    mixed = tl.where(real, mixed * tl.where(total == 0, 0.0, 1.0 / total)[:, None], 0.0)
    place = place.to(tl.int64)
    if place < 0:
        tl.store(out + ((-1 - place) * queries + query) * HEAD_DIM + channels, mixed, inside)
    else:
        tl.store(parts + (place * queries + query) * HEAD_DIM + channels, mixed, inside)
        logs = tl.where(real, (maximum + tl.log2(total))[:, None], float("-inf"))
        tl.store(log_sums + place * queries + query, logs, present)


@triton.jit(do_not_specialize=["queries", "tokens", "total"])
def attention_merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    spans: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    queries: tl.tensor,
    tokens: tl.tensor,
    total: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SHARES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BRIEF: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Writes the rows of out (batch, queries, HEAD_DIM) that have several shares.

    parts: (shares, queries, HEAD_DIM), each share's own softmax. log_sums: (shares, queries), in base 2.
    spans: (batch, 2), each row's first share and its number of shares.
    With `starts`, the rows of `out` are packed as in `attention_append`.
    A program takes BLOCK_DIM channels of one query, and weighs each share by its part of the softmax's sum.
    """
    wait_for_inputs(DEPENDENT, BRIEF=BRIEF)
    row = tl.program_id(0) // queries
    first = tl.load(spans + 2 * row).to(tl.int64)
    shares = tl.load(spans + 2 * row + 1)
    if starts is not None:
        heads = queries // tokens
        begin, owned = packed_span(starts, total, counts, row, tokens)
        shares = tl.where(tl.program_id(0) % queries < owned * heads, shares, 0)
        out += (begin - row * tokens) * heads * HEAD_DIM
    if shares > 1:
        channels = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)[None, :]
        maximum = tl.full((1, 1), NO_SCORE, tl.float32)
        weight = tl.zeros((1, 1), tl.float32)
        mixed = tl.zeros((1, BLOCK_DIM), tl.float32)
        for start in tl.range(0, shares, BLOCK_SHARES, num_stages=1):
            share = start + tl.arange(0, BLOCK_SHARES)[:, None]
            places = (first + share) * queries + tl.program_id(0) % queries
            logs = tl.load(log_sums + places, share < shares, float("-inf"))
            tile = load_wide(parts + places * HEAD_DIM + channels, (share < shares) & (channels < HEAD_DIM))
            new_maximum = tl.maximum(maximum, tl.max(logs, 0, keep_dims=True))
            weights = tl.exp2(logs - new_maximum)
            shrink = tl.exp2(maximum - new_maximum)
            maximum = new_maximum
            weight = weight * shrink + tl.sum(weights, 0, keep_dims=True)
            mixed = mixed * shrink + tl.sum(weights * tile, 0, keep_dims=True)
        mixed /= tl.where(weight == 0, 1.0, weight)
        tl.store(out + tl.program_id(0).to(tl.int64) * HEAD_DIM + channels, mixed, channels < HEAD_DIM)


def count_shares(batch: int, wanted: int, balanced: bool = True) -> int:
    """How many shares to cut a list's keys into, if `wanted` would fill the GPU.

    If `balanced`, there is at least one for each row. Then no share is longer than the mean row, so one long row can't
    hold up the rest.
    """
    rows = min(batch, _LISTED_ROWS)
    return max(rows if balanced else 1, min(wanted, rows * _MOST_SHARES))


class Shares:
    """The result of a launch over about `wanted` shares of the keys, and the buffers from which it is merged.

    The result is shaped like `q`, and each of the `batch` rows has up to `queries` vectors in it.
    """

    def __init__(self, q: Tensor, batch: int, queries: int, wanted: int) -> None:
        self._batch = batch
        self._queries = queries
        self._wanted = wanted
        self._lists = blocks(batch, _LISTED_ROWS)
        self._entries = wanted + min(batch, _LISTED_ROWS) - 1
        kept = (self._lists * self._entries, queries) if wanted > 1 else (1, 1)
        self._out = q.new_empty(q.shape)
        parts = q.new_empty((*kept, q.shape[-1]), dtype=torch.float32)
        self._partial = (parts, parts.new_empty(kept), q.new_empty((batch, 2), dtype=torch.int32))

    def grid(self, programs: int) -> tuple[int, int]:
        """For a kernel that takes this many programs for a share."""
        return self._entries * programs, self._lists

    def arguments(self) -> dict[str, object]:
        """What that kernel passes to `find_share`, `place_share` and `store_share`."""
        rows = 1 if self._batch == 1 else _LISTED_ROWS
        return dict(out=self._out, partial=self._partial, batch=self._batch, wanted=self._wanted, BLOCK_ROWS=rows)

    def merged(self, counts: Tensor | None, starts: Tensor | None, tokens: int) -> Tensor:
        out = self._out
        if self._wanted == 1:
            return out
        head_dim = out.shape[-1]
        parts, log_sums, spans = self._partial
        block_shares, block_dim = (64, 64) if self._batch == 1 else (16, 128)
        launch(attention_merge, (self._batch * self._queries, blocks(head_dim, block_dim)))(
            out=out,
            parts=parts,
            log_sums=log_sums,
            spans=spans,
            counts=None if starts is None else counts,
            starts=starts,
            tokens=tokens,
            total=out.shape[1],
            queries=self._queries,
            HEAD_DIM=head_dim,
            BLOCK_SHARES=block_shares,
            BRIEF=self._batch == 1,
            BLOCK_DIM=padded(head_dim, SMALLEST_DOT, block_dim),
        )
        return out
