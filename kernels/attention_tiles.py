"""What decode and prefill attention share: RoPE, and the running softmax over a range of a ring's keys.

Keys are indexed from the call's first new token, so cached keys have negative indices.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import DTYPES, LOG2_E, load_wide

NO_SCORE = tl.constexpr(-3.0e38)  # the maximum before any key; finite, so that differences with it are never NaN


def operand_dtype(q: Tensor, keys: Tensor) -> tl.dtype:
    """What the products' operands are rounded to: the cache's dtype if the queries share it, else fp32."""
    return DTYPES[keys.dtype] if q.dtype == keys.dtype else tl.float32


@triton.jit
def cached_length(lengths: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(lengths + row), 0)


@triton.jit
def load_rotated(
    heads: tl.tensor,
    rotation: tl.tensor,
    token: tl.tensor,
    present: tl.tensor,
    weight: tl.tensor,
    norm: tl.tuple,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """The heads at (rows, 1) pointers, in fp32, turned by the angles of `token`, which counts through the batch.

    With a `weight` they are normalised first. norm: the epsilon, and what is added to the weight.
    """
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    tile = load_wide(heads + channels, present & (channels < HEAD_DIM))
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(tile * tile, 1, keep_dims=True) / HEAD_DIM + norm[0])
        tile *= inverse * (load_wide(weight + channels, channels < HEAD_DIM) + norm[1])
    if rotation is not None:
        turned = channels < 2 * HALF
        partner = load_wide(heads + (channels + HALF) % (2 * HALF), present & turned)
        if weight is not None:
            partner *= inverse * (load_wide(weight + (channels + HALF) % (2 * HALF), turned) + norm[1])
        angles = rotation + token * (2 * HALF) + channels % HALF
        cos = load_wide(angles, present & turned)
        sin = load_wide(angles + HALF, present & turned)
        tile = tl.where(turned, tile * cos + tl.where(channels < HALF, -partner, partner) * sin, tile)
    return tile


@triton.jit
def in_base_2(products: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """The scores, with the soft cap if there is one. Near zero, where 1 - e^-2u would cancel, tanh is its series."""
    scores = products * (scale * LOG2_E)
    if cap is not None:
        u = products * (scale / cap)
        small = tl.exp(-2.0 * tl.abs(u))
        far = tl.where(u < 0, small - 1.0, 1.0 - small) / (1.0 + small) * (cap * LOG2_E)
        scores = tl.where(u * u < 0.01, scores * (1.0 + u * u * (-1.0 / 3 + u * u * (2.0 / 15))), far)
    return scores


@triton.jit
def attend(
    running: tl.tuple,
    queries: tl.tensor,
    token: tl.tensor,
    ring: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    key_bias: tl.tensor,
    bias_table: tl.tuple,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold the keys from `begin` to `end` into each query's running (maximum, sum of weights, weighted values).

    ring: one head's keys and values, the slot of key 0, and the capacity. No slot outside the range is read.
    token: (rows, 1), each query's own index, or None if every query sees the whole range.
    bias_table: where each query's row of `key_bias` starts, the position of key 0, and the length of a row.
    """
    maximum, total, mixed = running
    keys, values, origin, capacity = ring
    channels = tl.arange(0, queries.shape[1])[None, :]
    for start in range(begin, end, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)
        slot = tl.where(origin + index < 0, origin + index + capacity, origin + index)
        offsets = slot.to(tl.int64)[:, None] * HEAD_DIM + channels
        filled = (index[:, None] < end) & (channels < HEAD_DIM)
        key_tile = tl.load(keys + offsets, filled, 0.0).to(queries.dtype)
        value_tile = tl.load(values + offsets, filled, 0.0).to(queries.dtype)
        scores = in_base_2(tl.dot(queries, tl.trans(key_tile), input_precision="ieee"), scale, cap)
        if key_bias is not None:
            bias_rows, length, positions = bias_table
            position = tl.minimum(length.to(tl.int64) + index[None, :], positions - 1)
            scores += tl.load(key_bias + bias_rows + position) * LOG2_E
        visible = index[None, :] < end
        if token is not None:
            visible = visible & (index[None, :] <= token) & (index[None, :] > token - window)
        scores = tl.where(visible, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        shares = tl.exp2(scores - new_maximum[:, None])
        shrink = tl.exp2(maximum - new_maximum)
        maximum = new_maximum
        total = total * shrink + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(queries.dtype), value_tile, mixed * shrink[:, None], input_precision="ieee")
    return maximum, total, mixed


@triton.jit
def no_keys(ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tuple:
    """The running softmax before its first key."""
    maximum = tl.full((ROWS,), NO_SCORE, tl.float32)
    return maximum, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK_DIM), tl.float32)
