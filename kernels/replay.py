"""Steps of Mamba2 and the delta rule on a stored state and a log of recent inputs, as in `ops/replay.py`.

A program takes some value channels of one head, or all of them, and walks along the keys a chunk at a time. Each thread
adds up its own products over the chunks, so threads exchange sums only once for each token.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import (
    SMALLEST_DOT,
    as_mask,
    blocks,
    load_wide,
    padded,
    processors,
    real_tokens,
    register_budget,
    silu,
    strides,
    wait_for_inputs,
)
from fastdecode.kernels.launch import launch
from fastdecode.kernels.slots import find_slot, store_zeros
from fastdecode.kernels.ssm_update import step_size
from fastdecode.ops import replay as op

LOGGED = tl.constexpr(op.LOGGED)
RING = tl.constexpr(op.RING)
APPLIED_CHUNK = 32  # key channels that `_apply` writes at a time
_APPLIED_CHUNK = tl.constexpr(APPLIED_CHUNK)
_CHUNK_BYTES = 64  # of a row of the state. Four threads share a row, so its sum takes two exchanges.
_MOST_CHANNELS = 64


@triton.jit
def _locate(SIZES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's row, head and value channels. SIZES are heads, groups, value_dim and key_dim."""
    BLOCKS: tl.constexpr = (SIZES[2] + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    channels = program % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    return (program // BLOCKS // SIZES[0]).to(tl.int64), program // BLOCKS % SIZES[0], channels


@triton.jit
def _of_head(state: tl.tensor, log: tl.tuple, slot: tl.tensor, head: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Pointers to one head's state and logged values, keys and scales, and then the log's first place and length."""
    values, keys, scales, cursors = log
    index = slot * SIZES[0] + head
    group = slot * SIZES[1] + head // (SIZES[0] // SIZES[1])
    logged = tl.load(cursors + 2 * slot + 1)
    return (
        state + index * (SIZES[2] * SIZES[3]),
        values + index * (LOGGED * SIZES[2]),
        keys + group * (RING * SIZES[3]),
        scales + index * (2 * RING),
        tl.load(cursors + 2 * slot),
        tl.minimum(tl.maximum(logged, 0), LOGGED),
    )


@triton.jit
def _within(indices: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (indices < SIZE) | (tl.constexpr(SIZE) % BLOCK == 0)


@triton.jit
def _tile(
    state: tl.tensor, channels: tl.tensor, lanes: tl.tensor, SIZES: tl.constexpr, KEYS_FIRST: tl.constexpr
) -> tl.tuple:
    """The pointers (channels, lanes) into a head's state, and their mask."""
    if KEYS_FIRST:
        state += channels[:, None] + lanes[None, :] * SIZES[2]
    else:
        state += channels[:, None] * SIZES[3] + lanes[None, :]
    in_value = _within(channels, SIZES[2], channels.shape[0])
    return state, in_value[:, None] & _within(lanes, SIZES[3], lanes.shape[0])[None, :]


@triton.jit
def _read_log(
    values: tl.tensor, scales: tl.tensor, first: tl.tensor, logged: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    """The values (LOGGED, channels), oldest first, and what the later decays leave of each gain and of the state."""
    order = tl.arange(0, LOGGED)
    present = order < logged
    gains = load_wide(scales + RING + ((first + order) & (RING - 1)), present)
    decays = load_wide(scales + ((first + order) & (RING - 1)), present)
    later = tl.cumsum(load_wide(scales + ((first + order + 1) & (RING - 1)), order + 1 < logged), reverse=True)
    values += ((first + order) & (LOGGED - 1))[:, None] * SIZE + channels[None, :]
    held = load_wide(values, present[:, None] & _within(channels, SIZE, channels.shape[0])[None, :])
    return held, gains * tl.exp(later), tl.exp(tl.sum(decays))


@triton.jit
def _logged_keys(
    keys: tl.tensor, first: tl.tensor, logged: tl.tensor, lanes: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    order = tl.arange(0, LOGGED)[:, None]
    inside = (order < logged) & _within(lanes, SIZE, lanes.shape[0])[None, :]
    return load_wide(keys + ((first + order) & (RING - 1)) * SIZE + lanes[None, :], inside)


@triton.jit
def _apply(own: tl.tuple, channels: tl.tensor, SIZES: tl.constexpr, KEYS_FIRST: tl.constexpr) -> None:
    """Add the logged tokens to these channels of the state."""
    state, values, keys, scales, first, logged = own
    held, weights, decay = _read_log(values, scales, first, logged, channels, SIZES[2])
    weighted = held * weights[:, None]
    for start in tl.range(0, SIZES[3], _APPLIED_CHUNK, num_stages=1):
        lanes = start + tl.arange(0, _APPLIED_CHUNK)
        pointers, inside = _tile(state, channels, lanes, SIZES, KEYS_FIRST)
        old = load_wide(pointers, inside)
        added = tl.dot(tl.trans(weighted), _logged_keys(keys, first, logged, lanes, SIZES[3]), input_precision="ieee")
        tl.debug_barrier()  # a small tile is loaded by several warps, which must all have read it by now
        tl.store(pointers, old * decay + added, inside)


@triton.jit(do_not_specialize=["slot_count"])
def settle_log(
    state: tl.tensor,
    log: tl.tuple,
    slots: tl.tensor,
    slot_count: tl.tensor,
    SIZES: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Apply each row's log to its state."""
    wait_for_inputs(DEPENDENT)
    row, head, channels = _locate(SIZES, BLOCK)
    slot, skipped = find_slot(slots, row, slot_count)
    if skipped:
        return
    own = _of_head(state, log, slot, head, SIZES)
    if own[5] > 0:  # the number of logged tokens
        _apply(own, channels, SIZES, KEYS_FIRST)


@triton.jit(do_not_specialize=["slot_count"])
def replay_log(
    out: tl.tensor,
    state: tl.tensor,
    log: tl.tuple,
    x: tl.tensor,
    k: tl.tensor,
    q: tl.tensor,
    dt: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    D: tl.tensor,
    z: tl.tensor,
    rates: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    x_strides: tl.tuple,
    key_strides: tl.tuple,
    query_strides: tl.tuple,
    dt_strides: tl.tuple,
    z_strides: tl.tuple,
    rate_strides: tl.tuple,
    head_strides: tl.tuple,
    limits: tl.tuple,
    most_rate: tl.tensor,
    slot_count: tl.tensor,
    TOKENS: tl.constexpr,
    SIZES: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Run and log TOKENS tokens a row. The tokens of a draft after its first find the state in the L1 cache.

    A program logs its own values. The scales and the keys are logged by the first of the programs that share them.
    """
    wait_for_inputs(DEPENDENT)
    HEADS: tl.constexpr = SIZES[0]
    VALUE_DIM: tl.constexpr = SIZES[2]
    KEY_DIM: tl.constexpr = SIZES[3]
    row, head, channels = _locate(SIZES, BLOCK)
    in_value = _within(channels, VALUE_DIM, BLOCK)
    out += (row * TOKENS * HEADS + head) * VALUE_DIM + channels
    count = real_tokens(counts, row, TOKENS)
    slot, skipped = find_slot(slots, row, slot_count)
    if skipped:
        store_zeros(out, in_value, TOKENS, HEADS * VALUE_DIM)
        return
    own = _of_head(state, log, slot, head, SIZES)
    state, values, keys, scales, first, logged = own
    if logged + TOKENS > LOGGED:
        _apply(own, channels, SIZES, KEYS_FIRST)
        tl.debug_barrier()  # other threads read what these have written, and overwrite the values that they have read
        first += logged
        logged *= 0

    held, weights, remains = _read_log(values, scales, first, logged, channels, VALUE_DIM)
    order = tl.arange(0, LOGGED)
    group = (head // (HEADS // SIZES[1])).to(tl.int64)
    leads = tl.program_id(0) % ((VALUE_DIM + BLOCK - 1) // BLOCK) == 0
    head = head.to(tl.int64)
    speed = tl.exp(tl.load(A_log + head * head_strides[0]).to(tl.float32))
    shift = tl.load(dt_bias + head * head_strides[1]).to(tl.float32)
    k += row * key_strides[0] + group * key_strides[2]
    q += row * query_strides[0] + group * query_strides[2]
    for index in tl.range(TOKENS, num_stages=1, disable_licm=True):  # the state would not fit the registers
        token = tl.full((), 0, tl.int64) + index
        place = logged + index
        inputs = load_wide(x + row * x_strides[0] + token * x_strides[1] + head * x_strides[2] + channels, in_value)
        if z is not None:
            gate = load_wide(z + row * z_strides[0] + token * z_strides[1] + head * z_strides[2] + channels, in_value)
        step = tl.load(dt + row * dt_strides[0] + token * dt_strides[1] + head).to(tl.float32)
        if rates is not None:
            rate = tl.load(rates + row * rate_strides[0] + token * rate_strides[1] + head).to(tl.float32)

        # The products of the state and of the earlier keys with the query, and with the key.
        answer = tl.zeros((BLOCK, CHUNK), tl.float32)
        recalled = answer
        scores = tl.zeros((LOGGED, CHUNK), tl.float32)
        overlaps = scores
        own_score = tl.zeros((1, CHUNK), tl.float32)
        key_squares = own_score
        query_squares = own_score
        drafted = (order - logged).to(tl.int64)[:, None]
        for start in tl.static_range(0, KEY_DIM, CHUNK):
            lanes = start + tl.arange(0, CHUNK)
            in_key = _within(lanes, KEY_DIM, CHUNK)[None, :]
            pointers, inside = _tile(state, channels, lanes, SIZES, KEYS_FIRST)
            cells = load_wide(pointers, inside)
            known = _logged_keys(keys, first, logged, lanes, KEY_DIM)
            if TOKENS > 1:
                fresh = (drafted >= 0) & (drafted < token) & in_key
                known += load_wide(k + drafted * key_strides[1] + lanes[None, :], fresh)
            query = load_wide(q + token * query_strides[1] + lanes[None, :], in_key)
            key = load_wide(k + token * key_strides[1] + lanes[None, :], in_key)
            answer += cells * query
            scores += known * query
            own_score += key * query
            if rates is not None:
                recalled += cells * key
                overlaps += known * key
                key_squares += key * key
                query_squares += query * query

        gain = step_size(step + shift, limits, True)
        fall = -speed * gain
        weights *= tl.exp(fall)
        remains *= tl.exp(fall)
        value = inputs
        if rates is not None:
            gain = tl.rsqrt(tl.sum(key_squares) + 1e-6)
            memory = remains * tl.sum(recalled, 1) + tl.sum(held * (weights * tl.sum(overlaps, 1))[:, None], 0)
            value = (inputs - gain * memory) * (most_rate / (1.0 + tl.exp(-rate)))
        y = remains * tl.sum(answer, 1) + tl.sum(held * (weights * tl.sum(scores, 1))[:, None], 0)
        y += gain * tl.sum(own_score) * value
        if TOKENS > 1:
            held = tl.where(order[:, None] == place, value[None, :], held)
            weights = tl.where(order == place, gain, weights)
        if rates is not None:
            y *= tl.rsqrt((tl.sum(query_squares) + 1e-6) * KEY_DIM)
        if D is not None:
            y += tl.load(D + head * head_strides[2]).to(tl.float32) * inputs
        if z is not None:
            y *= silu(gate)
        real = index < count
        tl.store(out + token * (HEADS * VALUE_DIM), tl.where(real, y, 0.0), in_value)
        tl.store(values + ((first + place) & (LOGGED - 1)) * VALUE_DIM + channels, value, in_value & as_mask(real))
        if real & leads:
            ring = (first + place) & (RING - 1)
            tl.store(scales + ring, fall)
            tl.store(scales + RING + ring, gain)
            if head % (HEADS // SIZES[1]) == 0:
                for start in tl.static_range(0, KEY_DIM, 4 * CHUNK):
                    wider = start + tl.arange(0, 4 * CHUNK)
                    copied = load_wide(k + token * key_strides[1] + wider, wider < KEY_DIM)
                    tl.store(keys + ring * KEY_DIM + wider, copied, wider < KEY_DIM)


def _shared(call: op.SettleCall) -> tuple[tuple[int], dict[str, object]]:
    """The grid and the arguments of both kernels. A head is split among programs where the GPU would be partly idle."""
    _, heads, _, value_dim = call.log_values.shape
    _, groups, _, key_dim = call.log_keys.shape
    whole_heads = len(call.slots) * heads
    share = whole_heads * value_dim // processors(call.state.device)
    block = padded(min(value_dim, share), SMALLEST_DOT, _MOST_CHANNELS)
    return (whole_heads * blocks(value_dim, block),), dict(
        state=call.state,
        log=(call.log_values, call.log_keys, call.log_scales, call.cursors),
        slots=call.slots,
        slot_count=len(call.state),
        SIZES=(heads, groups, value_dim, key_dim),
        KEYS_FIRST=call.keys_first,
        BLOCK=block,
        num_warps=min(4, block * call.state.itemsize // 32) if call.keys_first else 2,  # 16 bytes of a chunk a thread
        **register_budget(255),
    )


def settle(call: op.SettleCall) -> None:
    grid, shared = _shared(call)
    launch(settle_log, grid)(**shared)


def replay(call: op.ReplayCall) -> Tensor:
    grid, shared = _shared(call)
    out = call.x.new_empty(call.x.shape)
    launch(replay_log, grid)(
        out=out,
        x=call.x,
        k=call.k,
        q=call.q,
        dt=call.dt,
        A_log=call.A_log,
        dt_bias=call.dt_bias,
        D=call.D,
        z=call.z,
        rates=call.rates,
        counts=call.counts,
        x_strides=strides(call.x, 3),
        key_strides=strides(call.k, 3),
        query_strides=strides(call.q, 3),
        dt_strides=strides(call.dt, 2),
        z_strides=strides(call.z, 3),
        rate_strides=strides(call.rates, 2),
        head_strides=(*strides(call.A_log, 1), *strides(call.dt_bias, 1), *strides(call.D, 1)),
        limits=(float(call.dt_min), float(call.dt_max)),
        most_rate=float(call.most_rate),
        TOKENS=call.x.shape[1],
        CHUNK=SMALLEST_DOT if call.keys_first else _CHUNK_BYTES // call.state.itemsize,
        **shared,
    )
    return out
