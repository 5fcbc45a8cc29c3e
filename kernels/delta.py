"""The gated delta rule token by token, and the choice between that and the chunked scan."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels import common
from fastdecode.kernels.common import (
    SMALLEST_DOT,
    as_mask,
    blocks,
    load_wide,
    padded,
    register_budget,
    wait_for_inputs,
)
from fastdecode.kernels.delta_chunks import delta_chunks
from fastdecode.kernels.delta_gates import decay_parameters, log_decay, update_rate
from fastdecode.kernels.delta_scan import delta_scan
from fastdecode.kernels.launch import launch
from fastdecode.kernels.slots import (
    count_chunks,
    find_slot,
    find_tokens,
    input_strides,
    store_zeros,
)
from fastdecode.ops.delta import SHORTEST_SCAN, DeltaCall, result_shape

TENSOR_CORE_CHUNK = 32  # updates; with 64 the kernels have no registers to spare
_LARGEST_SCANNED = 128  # channels of a key


@triton.jit
def _vector(pointers: tl.tensor, mask: tl.tensor, NORMALISE: tl.constexpr) -> tl.tensor:
    vector = load_wide(pointers, mask)
    if NORMALISE:
        vector *= tl.rsqrt(tl.sum(vector * vector, 0, keep_dims=True) + 1e-6)
    return vector


@triton.jit(do_not_specialize=["tokens", "slot_count"])
def delta_update(
    out: tl.tensor,
    v: tl.tensor,
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    most_rate: tl.tensor,
    scale: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    v_strides: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    tokens: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    UPDATES: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    COMMIT: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Run the delta rule token by token.

    out: (batch, T, HEADS, VALUE_DIM). state: (slots, HEADS, KEY_DIM, VALUE_DIM), mutated with COMMIT.

    The columns of a state don't affect each other. A program holds BLOCK_VALUE of them in registers through all the
    tokens, so each element is read and written once.
    """
    wait_for_inputs(DEPENDENT)
    VALUE_BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_VALUE - 1) // BLOCK_VALUE
    head = (tl.program_id(0) // VALUE_BLOCKS % HEADS).to(tl.int64)
    row = (tl.program_id(0) // VALUE_BLOCKS // HEADS).to(tl.int64)
    lanes = tl.arange(0, BLOCK_KEY)[:, None]
    columns = tl.program_id(0) % VALUE_BLOCKS * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
    in_key = lanes < KEY_DIM
    in_value = (columns < VALUE_DIM) | (VALUE_DIM % BLOCK_VALUE == 0)
    origin, first, width, count = find_tokens(starts, counts, row, tokens)
    out += (first * HEADS + head) * VALUE_DIM + columns
    slot, skipped = find_slot(slots, row, slot_count)
    if slots is not None and skipped:
        store_zeros(out, in_value, width, HEADS * VALUE_DIM)
        return
    state += ((slot * HEADS + head) * KEY_DIM + lanes) * VALUE_DIM + columns
    current = load_wide(state, in_key & in_value)
    parameters = decay_parameters(A_log, dt_bias, lower_bound, head, lanes if BY_CHANNEL else None, KEY_DIM)
    q += origin * q_strides[0] + head // GROUP * q_strides[2] + lanes
    k += origin * k_strides[0] + head // GROUP * k_strides[2] + lanes
    v += origin * v_strides[0] + head * v_strides[2] + columns
    a += origin * a_strides[0] + head // GROUP * a_strides[2] + head % GROUP * (KEY_DIM if BY_CHANNEL else 1)
    b += origin * b_strides[0] + head // GROUP * b_strides[2] + head % GROUP

    for index in range(width):
        token = tl.full((), 0, tl.int64) + index
        query = _vector(q + token * q_strides[1], in_key, NORMALISE) * scale
        changed = current
        for update in tl.static_range(UPDATES):
            passed = tl.full((), update * (HEADS // GROUP), tl.int64)  # the key heads of the earlier updates
            key = _vector(k + token * k_strides[1] + passed * k_strides[2], in_key, NORMALISE)
            own_b = tl.load(b + token * b_strides[1] + passed * b_strides[2]).to(tl.float32)
            rate = update_rate(own_b, most_rate, SIGMOID)
            if update == 0:
                own_a = a + token * a_strides[1]
                g = load_wide(own_a + lanes, in_key) if BY_CHANNEL else tl.load(own_a).to(tl.float32)
                changed *= tl.exp(log_decay(g, parameters))
            value = load_wide(v + token * v_strides[1] + passed * GROUP * v_strides[2], in_value)
            changed += key * ((value - tl.sum(changed * key, 0, keep_dims=True)) * rate)
        current = tl.where(token < count, changed, current)
        y = tl.where(token < count, tl.sum(current * query, 0, keep_dims=True), 0.0)
        tl.store(out + token * (HEADS * VALUE_DIM), y, in_value)

    if COMMIT:
        tl.debug_barrier()  # a small tile is loaded by several warps, which must all have read it by now
        tl.store(state, current, in_key & in_value & as_mask(count > 0))


def delta(call: DeltaCall) -> Tensor:
    """Launch the delta rule: one kernel, or two for a chunked scan."""
    v = call.v
    q = call.q
    k = call.k
    out = v.new_empty(result_shape(v, call.state))
    _, tokens, heads, value_dim = out.shape
    batch, longest = call.extent(v)
    key_dim = k.shape[3]
    rows = dict(
        counts=call.counts,
        slots=call.slots,
        starts=call.starts,
        tokens=tokens,
        slot_count=len(call.state),
        HEADS=heads,
        GROUP=call.b.shape[3],
        UPDATES=call.updates,
    )
    keys = dict(q=q, k=k, q_strides=input_strides(call, q, 3), k_strides=input_strides(call, k, 3), KEY_DIM=key_dim)
    gates: dict[str, object] = dict(
        a=call.a,
        b=call.b,
        A_log=call.A_log,
        dt_bias=call.dt_bias,
        lower_bound=None if call.lower_bound is None else float(call.lower_bound),
        a_strides=input_strides(call, call.a, 3),
        b_strides=input_strides(call, call.b, 3),
    )
    gates |= dict(
        most_rate=float(call.most_rate), scale=call.query_scale, SIGMOID=call.sigmoid, NORMALISE=call.normalise
    )
    values = dict(
        out=out, v=v, state=call.state, v_strides=input_strides(call, v, 3), VALUE_DIM=value_dim, COMMIT=call.commit
    )
    if longest < SHORTEST_SCAN or key_dim > _LARGEST_SCANNED or call.updates > SMALLEST_DOT:
        block_key = padded(key_dim)
        block_value = padded(value_dim, most=16)
        launch(delta_update, (batch * heads * blocks(value_dim, block_value),))(
            **rows,
            **keys,
            **gates,
            **values,
            BY_CHANNEL=call.by_channel,
            BLOCK_KEY=block_key,
            BLOCK_VALUE=block_value,
            num_warps=padded(block_key * block_value // 1024, most=8),
            **register_budget(255),
        )
        return out

    # Products in fp32 hold their operands in registers, and need small tiles. A state can exceed fp16's range.
    tensor_cores = v.dtype == q.dtype == k.dtype == torch.bfloat16
    operand, parts = (torch.bfloat16, 2) if tensor_cores else (torch.float32, 1)
    chunk = TENSOR_CORE_CHUNK if tensor_cores else SMALLEST_DOT
    block_key = padded(key_dim, least=SMALLEST_DOT)
    is_cramped = call.by_channel and not common.is_hopper(v.device)  # the decayed copies of k take more registers
    block_value = padded(value_dim, SMALLEST_DOT, SMALLEST_DOT if is_cramped else chunk)
    chunks = count_chunks(call, v, chunk // call.updates)
    tiles = dict(
        matrices=v.new_empty((heads, chunks, 1 + parts, chunk, chunk), dtype=operand),
        scales=v.new_empty((heads, chunks, 4, chunk), dtype=torch.float32),
        vectors=v.new_empty((heads, chunks, 1 + 2 * parts, chunk, block_key), dtype=operand)
        if call.by_channel
        else None,
        remains=v.new_empty((heads, chunks, block_key), dtype=torch.float32) if call.by_channel else None,
        chunks=chunks,
        PARTS=parts,
        CHUNK=chunk,
        num_warps=4 if tensor_cores else 8,
        **register_budget(255),
    )
    at_once = block_key if tensor_cores and not call.by_channel else min(block_key, 32)
    launch(delta_chunks, (heads * chunks,))(
        **rows, **keys, **gates, **tiles, PADDED_KEY=block_key, BLOCK_KEY=at_once, num_stages=1
    )
    launch(delta_scan, (batch * heads * blocks(value_dim, block_value),))(
        **rows, **keys, **values, **tiles, BLOCK_KEY=block_key, BLOCK_VALUE=block_value, num_stages=2
    )
    return out
