"""Attention on a paged cache of latents. It finds pages and cuts the keys into shares as ordinary attention does."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels import common
from fastdecode.kernels.attention_pages import exists, first_page, head_offset, locate_tile, locate_writes, look_up_tile
from fastdecode.kernels.attention_shares import Shares, count_shares, find_share, place_share, store_share
from fastdecode.kernels.attention_tiles import NO_SCORE, cached_length, operand_dtype, packed_span
from fastdecode.kernels.common import (
    LOG2_E,
    SMALLEST_DOT,
    as_mask,
    blocks,
    load_wide,
    padded,
    real_tokens,
    register_budget,
    strides,
    wait_for_inputs,
)
from fastdecode.kernels.launch import launch
from fastdecode.ops.latent import LatentAppendCall, LatentAttentionCall, LatentCall

_SIZES = ["tokens", "total", "pages_stride", "pool_size", "capacity"]


@triton.jit
def _rotated(
    heads: tl.tensor,
    present: tl.tensor,
    rotation: tl.tensor,
    SHARED: tl.constexpr,
    PAIRING: tl.constexpr,
    BLOCK_SHARED: tl.constexpr,
) -> tl.tensor:
    """The vectors at (rows, 1) pointers, in fp32, turned by the one token's `rotation`."""
    channels = tl.arange(0, BLOCK_SHARED)[None, :]
    inside = channels < SHARED
    if rotation is None:
        turned = load_wide(heads + channels, present & inside)
    else:
        HALF: tl.constexpr = SHARED // 2
        if PAIRING == "pairs":
            angle = channels // 2
            is_second = channels % 2 == 1
        else:
            angle = channels % HALF
            is_second = channels >= HALF
        first = load_wide(heads + (angle if PAIRING == "halves" else 2 * angle), present & inside)
        second = load_wide(heads + (angle + HALF if PAIRING == "halves" else 2 * angle + 1), present & inside)
        cos = load_wide(rotation + angle, inside)
        sin = load_wide(rotation + HALF + angle, inside)
        turned = tl.where(is_second, second * cos + first * sin, first * cos - second * sin)
    return turned


@triton.jit(do_not_specialize=_SIZES)
def latent_append(
    out: tl.tensor,
    q_shared: tl.tensor,
    latent: tl.tensor,
    k_shared: tl.tensor,
    norm: tl.tensor,
    rotation: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    q_strides: tl.tuple,
    latent_strides: tl.tuple,
    k_strides: tl.tuple,
    eps: tl.tensor,
    tokens: tl.tensor,
    total: tl.tensor,
    pages_stride: tl.tensor,
    pool_size: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    SHARED: tl.constexpr,
    PAIRING: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_SHARED: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Write new latents to `keys` and shared keys to `values`, and the rotated queries to `out`.

    A program rotates BLOCK_HEADS of one token. The token's first program also writes the cache.
    """
    wait_for_inputs(DEPENDENT)
    row = (tl.program_id(0) // tokens).to(tl.int64)
    token = tl.program_id(0) % tokens
    owned = tokens
    column = token.to(tl.int64)
    flat = row * tokens + column
    if starts is not None:
        start, owned = packed_span(starts, total, counts, row, tokens)
        if token >= owned:
            return
        column += start
        flat = column
    if pages is not None:
        pages += row * pages_stride
    if rotation is not None:
        rotation += flat * SHARED
    page = first_page(pages, row)
    count = tl.where(exists(page, pool_size), real_tokens(counts, row, owned), 0)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
    shared = tl.arange(0, BLOCK_SHARED)[None, :]
    q_shared += row * q_strides[0] + column * q_strides[1] + heads * q_strides[2]
    queries = _rotated(q_shared, (heads < HEADS) & as_mask(token < count), rotation, SHARED, PAIRING, BLOCK_SHARED)
    queries = tl.where(as_mask(token < count), queries, 0.0)
    tl.store(out + (flat * HEADS + heads) * SHARED + shared, queries, (heads < HEADS) & (shared < SHARED))

    is_kept = (tl.program_id(1) == 0) & (token < count) & (token >= count - capacity)
    place = (cached_length(lengths, row) + token) % capacity
    offset, writes = locate_writes(pages, pool_size, place, is_kept, 1, PAGE_SIZE)
    if writes:
        offset += head_offset(page, 0, capacity, 1, PAGE_SIZE)
        channels = tl.arange(0, BLOCK_RANK)
        new = load_wide(latent + row * latent_strides[0] + column * latent_strides[1] + channels, channels < RANK)
        if norm is not None:
            new *= tl.rsqrt(tl.sum(new * new) / RANK + eps) * load_wide(norm + channels, channels < RANK)
        tl.store(keys + offset * RANK + channels, new, channels < RANK)
        k_shared += row * k_strides[0] + column * k_strides[1]
        key = _rotated(k_shared, tl.full((1, 1), True, tl.int1), rotation, SHARED, PAIRING, BLOCK_SHARED)
        tl.store(values + offset * SHARED + shared, key, shared < SHARED)


@triton.jit(do_not_specialize=["batch", "wanted", *_SIZES])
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


def _arguments(call: LatentCall) -> dict[str, object]:
    """What both kernels take in order to find a row's tokens and keys."""
    _, _, page_size, rank = call.keys.shape
    _, total, heads, shared = call.q_shared.shape
    return dict(
        q_shared=call.q_shared,
        keys=call.keys,
        values=call.shared_keys,
        lengths=call.lengths,
        pages=call.pages,
        counts=call.counts,
        starts=call.starts,
        tokens=call.tokens,
        total=total,
        pages_stride=strides(call.pages, 1)[0],
        pool_size=len(call.keys),
        capacity=call.capacity,
        HEADS=heads,
        RANK=rank,
        SHARED=shared,
        PAGE_SIZE=None if call.capacity == page_size else page_size,
        BLOCK_RANK=padded(rank, SMALLEST_DOT),
        BLOCK_SHARED=padded(shared, SMALLEST_DOT),
    )


def append(call: LatentAppendCall) -> Tensor:
    """Launch the rotation and the write, as one kernel."""
    out = call.q_shared.new_empty(call.q_shared.shape)
    heads = out.shape[2]
    block_heads = padded(heads, most=16)
    launch(latent_append, (len(call.lengths) * call.tokens, blocks(heads, block_heads)))(
        out=out,
        latent=call.latent,
        k_shared=call.k_shared,
        norm=call.norm,
        rotation=call.rotation,
        q_strides=strides(call.q_shared, 3),
        latent_strides=strides(call.latent, 2),
        k_strides=strides(call.k_shared, 2),
        eps=float(call.eps),
        PAIRING=call.pairing,
        BLOCK_HEADS=block_heads,
        **_arguments(call),
    )
    return out


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def _tiling(call: LatentAttentionCall) -> Tiling:
    """The sums of a query take 512 registers at the published sizes, which limits the queries in a tile."""
    if call.q.dtype == torch.float32 or call.keys.dtype != call.q.dtype:
        return Tiling(SMALLEST_DOT, SMALLEST_DOT, warps=8, stages=1)
    if not common.is_hopper(call.q.device):
        return Tiling(SMALLEST_DOT, keys=32, warps=4, stages=2)
    if call.tokens == 1 and call.q.shape[2] <= 32:
        return Tiling(SMALLEST_DOT, keys=32, warps=4, stages=3)
    return Tiling(64, keys=32, warps=8, stages=3)


def attention(call: LatentAttentionCall) -> Tensor:
    """Launch attention, and a merge of the shares unless the queries fill the card without them."""
    q = call.q
    tiling = _tiling(call)
    batch = len(call.lengths)
    heads = q.shape[2]
    programs = common.processors(q.device) * (8 // tiling.warps)
    wanted = programs // blocks(padded(call.tokens) * heads, tiling.queries)
    shares = Shares(q, batch, call.tokens * heads, count_shares(batch, wanted, balanced=call.tokens == 1))
    launch(latent_attention, shares.grid(blocks(call.tokens * heads, tiling.queries)))(
        q=q,
        scale=float(call.scale),
        **shares.arguments(),
        **_arguments(call),
        OPERAND=operand_dtype(q, call.keys),
        LEAST_TILES=1 if call.tokens == 1 else 4,
        BLOCK_QUERIES=tiling.queries,
        BLOCK_KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **register_budget(255),
    )
    return shares.merged(call.counts, call.starts, call.tokens)
