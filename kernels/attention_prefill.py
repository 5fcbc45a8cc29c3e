"""Attention of many new tokens a row, on top of the cache."""

import triton
import triton.language as tl

from fastdecode.kernels.attention_tiles import attend, cached_length, load_rotated, no_keys
from fastdecode.kernels.common import load_wide, real_tokens


@triton.jit(do_not_specialize=["tokens", "capacity"])
def attention_append(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    rotation: tl.tensor,
    k_norm: tl.tensor,
    norm: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    tokens: tl.tensor,
    capacity: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """k, v: (batch, T, KV_HEADS, HEAD_DIM). keys, values: (batch, KV_HEADS, capacity, HEAD_DIM), mutated.

    A program rotates BLOCK_TOKENS tokens of one head and writes them to the ring. Only a row's last `capacity` real
    tokens are written, so no slot is written twice.
    """
    token_blocks = tl.cdiv(tokens, BLOCK_TOKENS)
    ring_index = (tl.program_id(0) // token_blocks).to(tl.int64)
    kv_head = ring_index % KV_HEADS
    row = ring_index // KV_HEADS
    token = (tl.program_id(0) % token_blocks * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]).to(tl.int64)
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    count = real_tokens(counts, row, tokens)
    kept = (token < count) & (token >= count - capacity)
    mask = kept & (channels < HEAD_DIM)

    heads = k + row * k_strides[0] + token * k_strides[1] + kv_head * k_strides[2]
    new_keys = load_rotated(heads, rotation, row * tokens + token, kept, k_norm, norm, HEAD_DIM, HALF, BLOCK_DIM)
    new_values = load_wide(v + row * v_strides[0] + token * v_strides[1] + kv_head * v_strides[2] + channels, mask)
    slot = token
    if lengths is not None:
        slot = (cached_length(lengths, row) + token) % capacity
    places = (ring_index * capacity + slot) * HEAD_DIM + channels
    tl.store(keys + places, new_keys, mask)
    tl.store(values + places, new_values, mask)


@triton.jit(do_not_specialize=["tokens", "capacity", "window", "positions"])
def attention_prefill(
    out: tl.tensor,
    q: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    rotation: tl.tensor,
    key_bias: tl.tensor,
    q_norm: tl.tensor,
    norm: tl.tuple,
    q_strides: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    positions: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """q, out: (batch, T, KV_HEADS, GROUP, HEAD_DIM). Writes `out` only.

    new_keys (rotated), new_values: (batch, KV_HEADS, T, HEAD_DIM). keys, values: the same with `capacity` for T.

    The queries of a KV head are ordered by token and then by head, and a program takes BLOCK_QUERIES of them. It
    visits the cached keys and then the new ones, from its first token's window to its last token and no others.
    """
    query_blocks = tl.cdiv(tokens.to(tl.int64) * GROUP, BLOCK_QUERIES)
    ring_index = tl.program_id(0) // query_blocks
    kv_head = ring_index % KV_HEADS
    row = ring_index // KV_HEADS
    first = (query_blocks - 1 - tl.program_id(0) % query_blocks) * BLOCK_QUERIES  # the longest start first
    first_token = (first // GROUP).to(tl.int32)
    within = (first % GROUP).to(tl.int32) + tl.arange(0, BLOCK_QUERIES)[:, None]
    token = first_token + within // GROUP
    member = (within % GROUP).to(tl.int64)
    count = real_tokens(counts, row, tokens)
    length = cached_length(lengths, row)

    heads = q + row * q_strides[0] + token.to(tl.int64) * q_strides[1] + kv_head * q_strides[2] + member * q_strides[3]
    queries = load_rotated(
        heads, rotation, row * tokens + token, token < count, q_norm, norm, HEAD_DIM, HALF, BLOCK_DIM
    )
    queries = queries.to(OPERAND)
    end = tl.minimum(((first + BLOCK_QUERIES - 1) // GROUP).to(tl.int32) + 1, count)
    begin = tl.where(first_token < count, tl.maximum(first_token - window + 1, -length), end)
    bias_table = ((kv_head * GROUP + member) * positions, length, positions)
    old = ring_index * capacity * HEAD_DIM
    new = ring_index * tokens * HEAD_DIM

    running = no_keys(BLOCK_QUERIES, BLOCK_DIM)
    ring = (keys + old, values + old, length % capacity, capacity)
    running = attend(
        running, queries, token, ring, begin, 0, window, scale, cap, key_bias, bias_table, HEAD_DIM, BLOCK_KEYS
    )
    ring = (new_keys + new, new_values + new, tl.full((), 0, tl.int32), tokens)
    _, total, mixed = attend(
        running,
        queries,
        token,
        ring,
        tl.maximum(begin, 0),
        end,
        window,
        scale,
        cap,
        key_bias,
        bias_table,
        HEAD_DIM,
        BLOCK_KEYS,
    )

    channels = tl.arange(0, BLOCK_DIM)[None, :]
    places = (((row * tokens + token) * KV_HEADS + kv_head) * GROUP + member) * HEAD_DIM + channels
    mixed = tl.where(token < count, mixed * (1.0 / total)[:, None], 0.0)
    tl.store(out + places, mixed, (token < tokens) & (channels < HEAD_DIM))
