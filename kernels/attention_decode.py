"""Attention of one new token a row, split over the cached keys."""

import triton
import triton.language as tl

from fastdecode.kernels.attention_tiles import NO_SCORE, attend, cached_length, in_base_2, load_rotated, no_keys
from fastdecode.kernels.common import LOG2_E, as_mask, load_wide, real_tokens


@triton.jit(do_not_specialize=["capacity", "window", "positions"])
def attention_decode(
    out: tl.tensor,
    log_sums: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    rotation: tl.tensor,
    key_bias: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    norm: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    scale: tl.tensor,
    cap: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    positions: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    COMMIT: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """q: (batch, 1, KV_HEADS, GROUP, HEAD_DIM). keys, values: (batch, KV_HEADS, capacity, HEAD_DIM), mutated.

    out: (batch, heads, splits, HEAD_DIM), each split's own softmax. log_sums: (batch, heads, splits), in base 2, or
    None if there is one split.

    A program takes the query heads of one KV head as one tile, and an equal share of the keys that the row's length
    makes visible. The last split, whose share is the shortest, also takes the new token and writes it to the cache.
    The slot that it writes is outside every window, so no program reads it.
    """
    HEAD_BLOCKS: tl.constexpr = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    head_block = tl.program_id(0) % HEAD_BLOCKS
    ring_index = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    kv_head = ring_index % KV_HEADS
    row = ring_index // KV_HEADS
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    members = (head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
    present = members[:, None] < GROUP
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = channels < HEAD_DIM

    length = cached_length(lengths, row)
    active = real_tokens(counts, row, 1) > 0
    heads = q + row * q_strides[0] + kv_head * q_strides[2] + members[:, None] * q_strides[3]
    queries = load_rotated(heads, rotation, row, present, q_norm, norm, HEAD_DIM, HALF, BLOCK_DIM)
    queries = queries.to(OPERAND)
    keys += ring_index * capacity * HEAD_DIM
    values += ring_index * capacity * HEAD_DIM
    origin = length % capacity
    bias_rows = (kv_head * GROUP + tl.minimum(members, GROUP - 1)) * positions
    visible = tl.where(active, tl.minimum(length, window - 1), 0)
    share = tl.cdiv(tl.cdiv(visible, splits), BLOCK_KEYS) * BLOCK_KEYS
    begin = split * share - visible
    maximum, total, mixed = attend(
        no_keys(BLOCK_HEADS, BLOCK_DIM),
        queries,
        None,
        (keys, values, origin, capacity),
        begin,
        tl.minimum(begin + share, 0),
        window,
        scale,
        cap,
        key_bias,
        (bias_rows[:, None], length, positions),
        HEAD_DIM,
        BLOCK_KEYS,
    )

    if active & (split == splits - 1):
        whole = tl.full((1, 1), True, tl.int1)
        new_head = k + row * k_strides[0] + kv_head * k_strides[2]
        new_key = load_rotated(new_head, rotation, row, whole, k_norm, norm, HEAD_DIM, HALF, BLOCK_DIM)
        new_key = new_key.to(keys.dtype.element_ty)
        new_value = load_wide(v + row * v_strides[0] + kv_head * v_strides[2] + channels, in_head)
        new_value = new_value.to(values.dtype.element_ty)
        written = origin.to(tl.int64) * HEAD_DIM + channels
        if COMMIT:
            tl.store(keys + written, new_key, in_head & as_mask(head_block == 0))
            tl.store(values + written, new_value, in_head & as_mask(head_block == 0))
        score = in_base_2(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1), scale, cap)
        if key_bias is not None:
            score += tl.load(key_bias + bias_rows + tl.minimum(length, positions - 1)) * LOG2_E
        new_maximum = tl.maximum(maximum, score)
        new_share = tl.exp2(score - new_maximum)
        shrink = tl.exp2(maximum - new_maximum)
        maximum = new_maximum
        total = total * shrink + new_share
        mixed = mixed * shrink[:, None] + new_share[:, None] * new_value.to(tl.float32)

    places = (ring_index * GROUP + members) * splits + split
    mixed *= tl.where(total == 0, 0.0, 1.0 / total)[:, None]
    tl.store(out + places[:, None] * HEAD_DIM + channels, mixed, present & in_head)
    if log_sums is not None:
        tl.store(log_sums + places, maximum + tl.log2(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def attention_merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """parts: (batch, heads, splits, HEAD_DIM). log_sums: (batch, heads, splits). Writes out: (batch, heads, HEAD_DIM).

    A program takes BLOCK_DIM channels of one head, and weighs each split by its share of the softmax's sum.
    """
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS)[:, None]
    channels = tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)[None, :]
    logs = tl.load(log_sums + head * splits + split, split < splits, float("-inf"))
    tile = load_wide(parts + (head * splits + split) * HEAD_DIM + channels, (split < splits) & (channels < HEAD_DIM))
    shares = tl.exp2(logs - tl.maximum(tl.max(logs, 0, keep_dims=True), NO_SCORE))
    total = tl.sum(shares, 0, keep_dims=True)
    mixed = tl.sum(shares * tile, 0, keep_dims=True) / tl.where(total == 0, 1.0, total)
    tl.store(out + head * HEAD_DIM + channels, mixed, channels < HEAD_DIM)
