"""Prepares all chunks of the gated delta rule at once, for `delta_scan`, whose file has the formulas."""

import triton
import triton.language as tl

from fastdecode.kernels.common import load_wide
from fastdecode.kernels.delta_gates import decay_parameters, log_decay, update_rate
from fastdecode.kernels.delta_tiles import in_parts, locate_updates, product, store_parts, transposed
from fastdecode.kernels.slots import find_chunk, find_slot, find_tokens

# A decay's logarithm below which fp32 has only 0. It replaces -inf, which would give NaN in a product with a mask.
_NOTHING_LEFT = tl.constexpr(-200.0)


@triton.jit
def _inverse(lower: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """(1 + lower)⁻¹, for a strictly lower triangle.

    Each step joins pairs of inverted blocks on the diagonal. A series in powers of `lower` would take as many products,
    but its terms grow large and cancel where keys are alike.
    """
    rows = tl.arange(0, lower.shape[0])[:, None]
    columns = tl.arange(0, lower.shape[0])[None, :]
    apart = rows ^ columns  # below n within a diagonal block of size n
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    size = 2
    while size < lower.shape[0]:
        corners = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        blocks = in_parts(inverse, OPERAND)
        inverse -= product(in_parts(product(blocks, in_parts(corners, OPERAND)), OPERAND), blocks)
        size *= 2
    return inverse


@triton.jit
def _squared_lengths(vectors: tl.tensor) -> tl.tensor:
    wide = vectors.to(tl.float32)
    return tl.sum(wide * wide, 1)


@triton.jit
def _fading(spans: tl.tensor, logarithms: tl.tuple) -> tl.tensor:
    """Each channel's decay over the updates that each row of `spans` marks."""
    return tl.exp(product((spans.to(tl.float32).to(logarithms[0].dtype),), logarithms))


@triton.jit
def _faded_products(
    queries: tl.tensor, keys: tl.tensor, logarithms: tl.tuple, mixing: tl.tensor, overlaps: tl.tensor
) -> tl.tuple:
    """Add qᵢ·kⱼ to `mixing` and kᵢ·kⱼ to `overlaps` for j ≤ i, with each channel's decay between j and i.

    Each pair j < i lies in the two halves of exactly one aligned block of 2, 4, 8 or more updates. Its decay is that
    from j to the block's middle times that from there to i. So one product serves all the blocks of a size.
    """
    OPERAND: tl.constexpr = logarithms[0].dtype
    rows = tl.arange(0, keys.shape[0])[:, None]
    columns = tl.arange(0, keys.shape[0])[None, :]
    apart = rows ^ columns
    mixing += tl.where(apart == 0, tl.sum(queries * keys, 1)[:, None], 0.0)
    half = 1
    while half < keys.shape[0]:
        fading = _fading((apart < half) & (((rows & half) != 0) == (columns <= rows)), logarithms)
        faded = in_parts(keys * fading, OPERAND)
        turned = transposed(faded)
        across = (apart >= half) & (apart < 2 * half)
        mixing += tl.where(across, product(((queries * fading).to(OPERAND),), (turned[0],)), 0.0)
        overlaps += tl.where(across, product(faded, turned), 0.0)
        half *= 2
    return mixing, overlaps


@triton.jit(do_not_specialize=["tokens", "chunks", "slot_count"])
def delta_chunks(
    matrices: tl.tensor,
    scales: tl.tensor,
    vectors: tl.tensor,
    remains: tl.tensor,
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
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    tokens: tl.tensor,
    chunks: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    UPDATES: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
) -> None:
    """Prepare each chunk's matrices and factors for `delta_scan`.

    A program takes one chunk of one head, unless it is all padding.

    Writes matrices: (HEADS, chunks, 1 + PARTS, CHUNK, CHUNK). The first turns d into outputs, and the others
    are the parts of the one that turns v - f k·S into d.
    Writes scales: (HEADS, chunks, 4, CHUNK), the factors of q·S, of k·S and of k ⊗ d in the next state, and f.
    With a decay for each channel, those factors leave it out, and it writes two more tensors.
    vectors: (HEADS, chunks, 1 + 2·PARTS, CHUNK, PADDED_KEY), f q, and in parts f k and k decayed to the chunk's end.
    remains: (HEADS, chunks, PADDED_KEY), the whole chunk's decay.
    Padding neither decays the state nor adds to it.
    """
    OPERAND: tl.constexpr = matrices.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    head = program // chunks
    row, start = find_chunk(starts, tl.program_id(0) % chunks, chunks, tokens, CHUNK // UPDATES)
    _, skipped = find_slot(slots, row, slot_count)
    origin, _first, _width, count = find_tokens(starts, counts, row, tokens)
    count = tl.where(skipped, 0, count)
    if start >= count:
        return
    offsets = tl.arange(0, CHUNK)
    token, update, real = locate_updates(start, count, UPDATES, CHUNK)
    passed = update * (HEADS // GROUP)  # the key heads of a token's earlier updates
    decays = real & (update == 0)
    q += origin * q_strides[0] + head // GROUP * q_strides[2]
    k += origin * k_strides[0] + head // GROUP * k_strides[2]
    a += origin * a_strides[0] + head // GROUP * a_strides[2] + head % GROUP * (1 if vectors is None else KEY_DIM)
    b += origin * b_strides[0] + head // GROUP * b_strides[2] + head % GROUP
    cells = offsets[:, None] * CHUNK + offsets[None, :]
    matrices += program * ((1 + PARTS) * CHUNK * CHUNK)
    scales += program * (4 * CHUNK) + offsets

    later = offsets[:, None] > offsets[None, :]
    if vectors is None:
        parameters = decay_parameters(A_log, dt_bias, lower_bound, head, None, KEY_DIM)
        decay = tl.where(decays, log_decay(load_wide(a + token * a_strides[1], decays), parameters), 0.0)
    else:
        decay = tl.zeros((CHUNK,), tl.float32)
    rate = load_wide(b + token * b_strides[1] + passed * b_strides[2], real)
    rate = tl.where(real, update_rate(rate, most_rate, SIGMOID), 0.0)
    mixing = tl.zeros((CHUNK, CHUNK), tl.float32)
    overlaps = tl.zeros((CHUNK, CHUNK), tl.float32)
    query_squares = tl.zeros((CHUNK,), tl.float32)
    key_squares = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, KEY_DIM if vectors is None else PADDED_KEY, BLOCK_KEY):
        lanes = first + tl.arange(0, BLOCK_KEY)[None, :]
        inside = real[:, None] & (lanes < KEY_DIM)
        queries = tl.load(q + token[:, None] * q_strides[1] + lanes, inside, 0.0).to(OPERAND)
        keys = tl.load(k + token[:, None] * k_strides[1] + passed[:, None] * k_strides[2] + lanes, inside, 0.0).to(
            OPERAND
        )
        if vectors is None:
            mixing = tl.dot(queries, tl.trans(keys), mixing, input_precision="ieee")
            overlaps = tl.dot(keys, tl.trans(keys), overlaps, input_precision="ieee")
        else:
            inside &= decays[:, None]
            parameters = decay_parameters(A_log, dt_bias, lower_bound, head, lanes, KEY_DIM)
            g = tl.where(
                inside, log_decay(load_wide(a + token[:, None] * a_strides[1] + lanes, inside), parameters), 0.0
            )
            g = tl.where(g < _NOTHING_LEFT, _NOTHING_LEFT, g)
            tl.store(remains + program * PADDED_KEY + lanes, tl.exp(tl.sum(g, 0, keep_dims=True)))
            logarithms = in_parts(g, OPERAND)
            TILE: tl.constexpr = CHUNK * PADDED_KEY
            own = vectors + program * ((1 + 2 * PARTS) * TILE) + offsets[:, None] * PADDED_KEY + lanes
            so_far = _fading(offsets[:, None] >= offsets[None, :], logarithms)
            tl.store(own, queries * so_far)
            store_parts(own + TILE, in_parts(keys * so_far, OPERAND), TILE)
            to_come = _fading(offsets[:, None] < offsets[None, :], logarithms)
            store_parts(own + (1 + PARTS) * TILE, in_parts(keys * to_come, OPERAND), TILE)
            mixing, overlaps = _faded_products(
                queries.to(tl.float32), keys.to(tl.float32), logarithms, mixing, overlaps
            )
        query_squares += _squared_lengths(queries)
        key_squares += _squared_lengths(keys)
    ones = tl.full((CHUNK,), 1.0, tl.float32)
    query_scale = (tl.rsqrt(query_squares + 1e-6) if NORMALISE else ones) * scale
    key_scale = tl.rsqrt(key_squares + 1e-6) if NORMALISE else ones

    # Each span's logarithms are summed afresh. A difference of running sums would lose digits after a strong decay.
    spans = tl.where(later, decay[:, None], 0.0)
    fading = tl.exp(tl.cumsum(decay, 0))
    tl.store(scales, fading * query_scale)
    tl.store(scales + CHUNK, fading * key_scale)
    tl.store(scales + 2 * CHUNK, tl.exp(tl.sum(spans, 0)) * key_scale)
    tl.store(scales + 3 * CHUNK, fading)
    between = tl.exp(tl.cumsum(spans, 0)) * key_scale[None, :]

    mixing *= query_scale[:, None] * between
    tl.store(matrices + cells, tl.where(offsets[:, None] >= offsets[None, :], mixing, 0.0))
    overlaps *= (key_scale * rate)[:, None] * between
    solver = in_parts(_inverse(tl.where(later, overlaps, 0.0), OPERAND) * rate[None, :], OPERAND)
    store_parts(matrices + CHUNK * CHUNK + cells, solver, CHUNK * CHUNK)
