"""The gated delta rule over many tokens, as matrix products on chunks.

Token i of a chunk decays the state and then adds kᵢ ⊗ dᵢ to it. Let S be the state before the chunk, fᵢ the decay up
to and including token i, fᵢⱼ the decay after token j up to and including i, and βᵢ the rate. Then

    dᵢ = βᵢ (vᵢ - fᵢ kᵢ·S - Σ_{j<i} fᵢⱼ (kᵢ·kⱼ) dⱼ)
    outᵢ = fᵢ qᵢ·S + Σ_{j≤i} fᵢⱼ (qᵢ·kⱼ) dⱼ

The first line is a triangular system whose matrix doesn't depend on S. So `delta_chunks` inverts it for all chunks at
once, and `delta_scan` is left with a few products for each chunk. q and k enter the products as they are stored, which
rounds nothing, and the results are scaled to those of unit vectors.

Where a token makes several updates, a chunk holds as many whole tokens as fit, and i counts their updates. Only a
token's first update decays the state, and only its last one has an output.

A decay for each key channel can't be taken out of the products, so it goes into copies of q and k, which are rounded.
Nothing is ever divided by a decay, so the result is finite however strong that is.
"""

import triton
import triton.language as tl

from fastdecode.kernels.common import as_mask, load_wide
from fastdecode.kernels.delta_tiles import in_parts, load_parts, locate_updates, product, transposed
from fastdecode.kernels.slots import find_slot, find_tokens, first_chunk


@triton.jit(do_not_specialize=["tokens", "chunks", "slot_count"])
def delta_scan(
    out: tl.tensor,
    v: tl.tensor,
    state: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    vectors: tl.tensor,
    remains: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    v_strides: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    tokens: tl.tensor,
    chunks: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    UPDATES: tl.constexpr,
    COMMIT: tl.constexpr,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Run the delta rule chunk by chunk.

    out: (batch, T, HEADS, VALUE_DIM). state: (slots, HEADS, KEY_DIM, VALUE_DIM), mutated with COMMIT.

    A program carries BLOCK_VALUE columns of one head's state, in fp32 registers, through the row's chunks in order.
    Whatever reaches the next state is multiplied in parts, so that rounding doesn't build up in it.
    """
    OPERAND: tl.constexpr = matrices.dtype.element_ty
    VALUE_BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_VALUE - 1) // BLOCK_VALUE
    TOKENS: tl.constexpr = CHUNK // UPDATES  # of a chunk
    TILE: tl.constexpr = CHUNK * BLOCK_KEY
    program = tl.program_id(0)
    head = (program // VALUE_BLOCKS % HEADS).to(tl.int64)
    row = (program // VALUE_BLOCKS // HEADS).to(tl.int64)
    columns = program % VALUE_BLOCKS * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
    lanes = tl.arange(0, BLOCK_KEY)
    offsets = tl.arange(0, CHUNK)
    in_value = columns < VALUE_DIM
    in_key = lanes[None, :] < KEY_DIM
    cells = offsets[:, None] * CHUNK + offsets[None, :]

    slot, skipped = find_slot(slots, row, slot_count)
    origin, first, width, count = find_tokens(starts, counts, row, tokens)
    count = tl.where(skipped, 0, count)
    state += (slot * HEADS + head) * (KEY_DIM * VALUE_DIM)
    elements = lanes[:, None] * VALUE_DIM + columns
    in_state = in_value & (lanes[:, None] < KEY_DIM) & as_mask(count > 0)
    current = load_wide(state + elements, in_state)
    own_chunks = head * chunks + first_chunk(starts, row, tokens, TOKENS)
    out += (first * HEADS + head) * VALUE_DIM
    q += origin * q_strides[0] + head // GROUP * q_strides[2]
    k += origin * k_strides[0] + head // GROUP * k_strides[2]
    v += origin * v_strides[0] + head * v_strides[2]

    for start in range(0, count, TOKENS):
        token, update, real = locate_updates(start, count, UPDATES, CHUNK)
        token = token.to(tl.int64)[:, None]
        update = update[:, None]
        real = real[:, None]
        chunk = own_chunks + start // TOKENS
        own_matrices = matrices + chunk * ((1 + PARTS) * CHUNK * CHUNK)
        own_scales = scales + chunk * (4 * CHUNK)
        if vectors is None:
            own_keys = k + token * k_strides[1] + update * (HEADS // GROUP) * k_strides[2]
            keys = (tl.load(own_keys + lanes[None, :], real & in_key, 0.0).to(OPERAND),)
        else:
            own_vectors = vectors + chunk * ((1 + 2 * PARTS) * TILE) + offsets[:, None] * BLOCK_KEY + lanes[None, :]
            keys = load_parts(own_vectors + TILE, PARTS, TILE)
        values = load_wide(v + token * v_strides[1] + update * HEADS * v_strides[2] + columns, real & in_value)
        solver = load_parts(own_matrices + CHUNK * CHUNK + cells, PARTS, CHUNK * CHUNK)

        before = in_parts(current, OPERAND)
        errors = values - product(keys, before) * tl.load(own_scales + CHUNK + offsets)[:, None]
        changes = product(solver, in_parts(errors, OPERAND))

        if vectors is None:
            queries = tl.load(q + token * q_strides[1] + lanes[None, :], real & in_key, 0.0).to(OPERAND)
        else:
            queries = tl.load(own_vectors)
        y = tl.dot(queries, before[0], input_precision="ieee") * tl.load(own_scales + offsets)[:, None]
        y = tl.dot(tl.load(own_matrices + cells), changes.to(OPERAND), y, input_precision="ieee")
        tl.store(out + token * (HEADS * VALUE_DIM) + columns, y, real & (update == UPDATES - 1) & in_value)

        added = in_parts(changes * tl.load(own_scales + 2 * CHUNK + offsets)[:, None], OPERAND)
        if vectors is None:
            current *= tl.load(own_scales + 4 * CHUNK - 1)
        else:
            keys = load_parts(own_vectors + (1 + PARTS) * TILE, PARTS, TILE)
            current *= tl.load(remains + chunk * BLOCK_KEY + lanes)[:, None]
        current = product(transposed(keys), added, current)

    if COMMIT:
        tl.debug_barrier()  # a small tile is loaded by several warps, which must all have read it by now
        tl.store(state + elements, current, in_state)
    for start in range(count, width, CHUNK):
        padding = (start + offsets).to(tl.int64)[:, None]
        zeros = tl.zeros((CHUNK, BLOCK_VALUE), tl.float32)
        tl.store(out + padding * (HEADS * VALUE_DIM) + columns, zeros, (padding < width) & in_value)
