"""The kernel that attends to cached latents. It finds pages and shares of keys as ordinary attention does."""

import triton
import triton.language as tl

from fastdecode.kernels.attention_pages import exists, first_page, head_offset, locate_tile, look_up_tile
from fastdecode.kernels.attention_shares import find_share, place_share, store_share
from fastdecode.kernels.attention_tiles import NO_SCORE, cached_length, packed_span
from fastdecode.kernels.common import (
    LOG2_E,
    real_tokens,
    wait_for_inputs,
)


@triton.jit(do_not_specialize=["batch", "wanted", "tokens", "total", "pages_stride", "pool_size", "capacity"])
def latent_attention(
    out: tl.tensor,
    partial: tl.tuple,
    q: tl.tensor,
    q_shared: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    scale: tl.tensor,
    batch: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    total: tl.tensor,
    pages_stride: tl.tensor,
    pool_size: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    SHARED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    OPERAND: tl.constexpr,
    LEAST_TILES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_SHARED: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Attend to the latents in `keys` and the shared keys in `values`. It writes as `store_share` does.

    A row's queries are ordered by token and then by head. A program takes BLOCK_QUERIES of them and one share of the
    keys that they see, and uses each tile of latents for both products. The queries are the products' second operand,
    which may be narrow and can stay in shared memory.
    """
    wait_for_inputs(DEPENDENT)
    query_blocks = tl.cdiv(tokens * HEADS, BLOCK_QUERIES)
    entry = tl.program_id(0) // query_blocks
    row, share, shares = find_share(
        entry, lengths, counts, batch, capacity, wanted, LEAST_TILES, BLOCK_ROWS, BLOCK_KEYS
    )
    if shares == 0:
        return
    place = place_share(partial[2], row, entry, share, shares, tl.num_programs(0) // query_blocks)
    first = (query_blocks - 1 - tl.program_id(0) % query_blocks) * BLOCK_QUERIES  # the longest programs start first
    owned = tokens
    flat = row * tokens
    if starts is not None:
        flat, owned = packed_span(starts, total, counts, row, tokens)
        if first >= owned * HEADS:
            return
        out += (flat - row * tokens) * (HEADS * RANK)  # `store_share` adds the row's offset
    if pages is not None:
        pages += row * pages_stride
    page = first_page(pages, row)
    count = tl.where(exists(page, pool_size), real_tokens(counts, row, owned), 0).to(tl.int32)
    length = tl.minimum(cached_length(lengths, row), capacity)
    seen = tl.minimum(length + tl.minimum((first + BLOCK_QUERIES - 1) // HEADS + 1, count), capacity)
    seen = tl.where(first < count * HEADS, seen, 0)
    tiles = tl.cdiv(seen, BLOCK_KEYS)
    begin = share * tiles // shares * BLOCK_KEYS
    end = (share + 1) * tiles // shares * BLOCK_KEYS

    query = first + tl.arange(0, BLOCK_QUERIES)
    real = query[:, None] < count * HEADS
    ends = tl.minimum(length + query // HEADS + 1, seen)[None, :]
    channels = tl.arange(0, BLOCK_RANK)[None, :]
    shared = tl.arange(0, BLOCK_SHARED)[None, :]
    own = flat * HEADS + query[:, None]
    queries = tl.trans(tl.load(q + own * RANK + channels, real & (channels < RANK), 0.0).to(OPERAND))
    shared_queries = tl.trans(tl.load(q_shared + own * SHARED + shared, real & (shared < SHARED), 0.0).to(OPERAND))
    cached = head_offset(page, 0, capacity, 1, PAGE_SIZE)
    keys += cached * RANK
    values += cached * SHARED
    maximum = tl.full((BLOCK_QUERIES,), NO_SCORE, tl.float32)
    weight = tl.zeros((BLOCK_QUERIES,), tl.float32)
    mixed = tl.zeros((BLOCK_RANK, BLOCK_QUERIES), tl.float32)
    if PAGE_SIZE is not None:
        entries = look_up_tile(pages, begin, seen, capacity, PAGE_SIZE, BLOCK_KEYS)
    for start in range(begin, end, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)[:, None]
        if PAGE_SIZE is None:
            offsets = index.to(tl.int64)
        else:
            offsets = locate_tile(entries, pool_size, start, 1, PAGE_SIZE, BLOCK_KEYS)[:, None]
            entries = look_up_tile(pages, start + BLOCK_KEYS, seen, capacity, PAGE_SIZE, BLOCK_KEYS)
        latents = tl.load(keys + offsets * RANK + channels, (index < seen) & (channels < RANK), 0.0).to(OPERAND)
        shared_keys = tl.load(values + offsets * SHARED + shared, (index < seen) & (shared < SHARED), 0.0).to(OPERAND)
        scores = tl.dot(shared_keys, shared_queries, input_precision="ieee")
        scores = tl.dot(latents, queries, scores, input_precision="ieee")
        scores = tl.where(index < ends, scores * (scale * LOG2_E), float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 0))
        weights = tl.exp2(scores - new_maximum[None, :])
        shrink = tl.exp2(maximum - new_maximum)
        maximum = new_maximum
        weight = weight * shrink + tl.sum(weights, 0)
        mixed = tl.dot(tl.trans(latents), weights.to(OPERAND), mixed * shrink[None, :], input_precision="ieee")
    store_share(
        running=(maximum, weight, tl.trans(mixed)),
        out=out,
        partial=partial,
        place=place,
        query=query[:, None],
        queries=tokens * HEADS,
        present=query[:, None] < owned * HEADS,
        real=real,
        HEAD_DIM=RANK,
    )
