"""Causal attention on top of a KV cache: chooses between decode and prefill, and sizes their tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.kernels import common, tuning
from fastdecode.kernels.attention_decode import attention_decode, attention_merge
from fastdecode.kernels.attention_prefill import attention_append, attention_prefill
from fastdecode.kernels.attention_tiles import operand_dtype
from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded, register_budget, strides
from fastdecode.kernels.launch import launch

_MOST_SPLITS = 128
_MERGED_AT_ONCE = 4096  # elements in a tile of the merge
_LONGEST_TRIAL = 8192  # keys


class Tiling(NamedTuple):
    """How `attention_decode` is launched."""

    keys: int
    splits: int
    stages: int


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    keys: Tensor
    values: Tensor
    lengths: Tensor
    counts: Tensor | None
    rotation: Tensor | None
    key_bias: Tensor | None
    scale: float
    window: int
    commit: bool
    cap: float | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    norm: tuple[float, float]

    @property
    def half(self) -> int:
        return 0 if self.rotation is None else self.rotation.shape[3]

    @property
    def positions(self) -> int:
        return 0 if self.key_bias is None else self.key_bias.shape[1]

    @property
    def block_dim(self) -> int:
        return padded(self.q.shape[4], least=SMALLEST_DOT)

    @property
    def tensor_cores(self) -> bool:
        """Otherwise the products are in fp32, whose operands are held in registers and need small tiles."""
        return self.q.dtype == self.keys.dtype != torch.float32

    @property
    def block_keys(self) -> int:
        """Up to 16 KB of keys, and as much of values."""
        return padded(8192 // self.block_dim, SMALLEST_DOT, 64) if self.tensor_cores else SMALLEST_DOT

    @property
    def block_heads(self) -> int:
        most = min(128, 8192 // self.block_dim) if self.tensor_cores else SMALLEST_DOT
        return padded(self.q.shape[3], SMALLEST_DOT, most)


def _decode(call: _Call, tiling: Tiling) -> Tensor:
    q, k, v, keys = call[:4]
    batch, _, kv_heads, group, head_dim = q.shape
    heads = batch * kv_heads * group
    out = q.new_empty(q.shape)
    parts, log_sums = out, None
    if tiling.splits > 1:
        parts = q.new_empty((heads, tiling.splits, head_dim), dtype=torch.float32)
        log_sums = q.new_empty((heads, tiling.splits), dtype=torch.float32)
    launch(attention_decode, (batch * kv_heads * blocks(group, call.block_heads), tiling.splits))(
        *(parts, log_sums, *call[:9], call.q_norm, call.k_norm, call.norm, strides(q, 4), strides(k, 3), strides(v, 3)),
        *(call.scale, call.cap, keys.shape[2], call.window, call.positions),
        *(kv_heads, group, head_dim, call.half, call.commit),
        *(operand_dtype(q, keys), call.block_dim, call.block_heads, tiling.keys),
        num_warps=8 if call.block_heads * call.block_dim > 4096 else 4,
        num_stages=tiling.stages,
        **register_budget(255),
    )
    if tiling.splits > 1:
        block_splits = padded(tiling.splits, least=32)
        block_dim = min(call.block_dim, _MERGED_AT_ONCE // block_splits)
        launch(attention_merge, (heads, blocks(head_dim, block_dim)))(
            out, parts, log_sums, tiling.splits, head_dim, block_splits, block_dim
        )
    return out


def _append(call: _Call, keys: Tensor, values: Tensor, lengths: Tensor | None) -> None:
    batch, tokens, kv_heads, head_dim = call.k.shape
    block_tokens = max(1, 2048 // call.block_dim)
    launch(attention_append, (batch * kv_heads * blocks(tokens, block_tokens),))(
        *(call.k, call.v, keys, values, lengths, call.counts, call.rotation, call.k_norm, call.norm),
        *(strides(call.k, 3), strides(call.v, 3)),
        *(tokens, keys.shape[2], kv_heads, head_dim, call.half, call.block_dim, block_tokens),
    )


def _prefill(call: _Call) -> Tensor:
    """The new keys go to a buffer of their own first: in the ring they would overwrite keys that are still needed."""
    q, keys = call.q, call.keys
    batch, tokens, kv_heads, group, head_dim = q.shape
    out = q.new_empty(q.shape)
    new_keys, new_values = (keys.new_empty((batch, kv_heads, tokens, head_dim)) for _ in range(2))
    _append(call, new_keys, new_values, None)
    block_queries = (128 if call.block_dim <= 128 else 32) if call.tensor_cores else SMALLEST_DOT
    launch(attention_prefill, (batch * kv_heads * blocks(tokens * group, block_queries),))(
        *(out, q, new_keys, new_values, *call[3:9], call.q_norm, call.norm, strides(q, 4)),
        *(call.scale, call.cap, tokens, keys.shape[2], call.window, call.positions),
        *(kv_heads, group, head_dim, call.half, operand_dtype(q, keys), call.block_dim, block_queries, call.block_keys),
        num_warps=8 if call.tensor_cores else 4,
        num_stages=2,
        **register_budget(255),
    )
    if call.commit:
        _append(call, keys, call.values, call.lengths)
    return out


def _trial(call: _Call, span: int) -> tuning.Trial[Tiling]:
    """A full ring of `span` keys, with every row active, on noise."""
    batch, kv_heads, _, head_dim = call.keys.shape

    def like(tensor: Tensor) -> Tensor:
        return tuning.noise(tensor.shape, tensor.dtype, tensor.device)

    keys = tuning.noise((batch, kv_heads, span, head_dim), call.keys.dtype, call.keys.device)
    scratch = call._replace(
        q=like(call.q),
        k=like(call.k),
        v=like(call.v),
        keys=keys,
        values=keys.flip(2),
        lengths=torch.full_like(call.lengths, span),
        counts=None if call.counts is None else torch.ones_like(call.counts),
        window=span,
    )
    return tuning.Trial(lambda tiling: _decode(scratch, tiling), (call.q.dtype, keys.dtype), [keys, scratch.values])


def _choose(call: _Call) -> Tiling:
    batch, _, kv_heads, group, head_dim = call.q.shape
    programs = batch * kv_heads * blocks(group, call.block_heads)
    processors = common.processors(call.q.device)

    def tiling(keys: int, programs_each: int) -> Tiling:
        """Shared memory has room for about two programs a multiprocessor, or four with tiles of half the size."""
        splits = min(programs_each * processors // programs, _MOST_SPLITS, blocks(padded(call.window), keys))
        return Tiling(keys, max(1, splits), 3 if call.tensor_cores and call.block_heads < 64 else 2)

    full, half = call.block_keys, max(SMALLEST_DOT, call.block_keys // 2)
    key_bytes = 2 * batch * kv_heads * head_dim * call.keys.element_size()
    span = min(padded(call.window, most=_LONGEST_TRIAL), max(1, tuning.SCRATCH_BYTES // key_bytes))
    key = ("attention", tuple(call.q.shape), span, call.q.dtype, call.keys.dtype, call.key_bias is not None)
    candidates = (tiling(full, 2), tiling(full, 1), tiling(full, 8), tiling(half, 4))
    return tuning.choose(key, candidates, call.q.device, lambda: _trial(call, span))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    counts: Tensor | None,
    rotation: Tensor | None,
    key_bias: Tensor | None,
    scale: float,
    window: int,
    commit: bool = True,
    cap: float = 0.0,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    pages: Tensor | None = None,
) -> Tensor:
    """See `fastdecode.ops.attention.attention`. At most two launches for one token a row, and three for more."""
    if pages is not None:
        raise NotImplementedError("Triton's attention takes no page table")
    window = min(window or keys.shape[2], keys.shape[2])
    extras = (commit, float(cap) or None, q_norm, k_norm, (float(eps), float(offset)))
    call = _Call(q, k, v, keys, values, lengths, counts, rotation, key_bias, float(scale), window, *extras)
    with torch.cuda.device_of(q):
        return _decode(call, _choose(call)) if q.shape[1] == 1 else _prefill(call)


def append(
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    counts: Tensor | None,
    rotation: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    offset: float,
    pages: Tensor | None = None,
) -> None:
    """See `fastdecode.ops.attention.append`. One launch."""
    if pages is not None:
        raise NotImplementedError("Triton's append takes no page table")
    extras = (True, None, None, k_norm, (float(eps), float(offset)))
    call = _Call(k[:, :, :, None], k, v, keys, values, lengths, counts, rotation, None, 1.0, 0, *extras)
    with torch.cuda.device_of(k):
        _append(call, keys, values, lengths)
