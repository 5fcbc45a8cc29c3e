"""Attention on a paged cache of latents: launches its two kernels, and sizes their tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.kernels import common
from fastdecode.kernels.attention_shares import Shares, count_shares
from fastdecode.kernels.attention_tiles import operand_dtype
from fastdecode.kernels.common import (
    SMALLEST_DOT,
    blocks,
    padded,
    register_budget,
    strides,
)
from fastdecode.kernels.latent_append import latent_append
from fastdecode.kernels.latent_attention import latent_attention
from fastdecode.kernels.launch import launch
from fastdecode.ops.latent import LatentAppendCall, LatentAttentionCall, LatentCall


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
