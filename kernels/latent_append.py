"""The kernel that writes new latents and shared keys to the cache, and rotates the queries."""

import triton
import triton.language as tl

from fastdecode.kernels.attention_pages import exists, first_page, head_offset, locate_writes
from fastdecode.kernels.attention_tiles import cached_length, packed_span
from fastdecode.kernels.common import (
    as_mask,
    load_wide,
    real_tokens,
    wait_for_inputs,
)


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


@triton.jit(do_not_specialize=["tokens", "total", "pages_stride", "pool_size", "capacity"])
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
