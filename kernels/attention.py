"""Causal attention on top of a paged KV cache: chooses between decode and prefill, and sizes their tiles."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.kernels import common, tuning
from fastdecode.kernels.attention_decode import attention_decode
from fastdecode.kernels.attention_prefill import attention_append, attention_prefill
from fastdecode.kernels.attention_shares import Shares, count_shares
from fastdecode.kernels.attention_tiles import operand_dtype
from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded, register_budget, strides
from fastdecode.kernels.launch import launch
from fastdecode.ops.attention import AppendCall, AttentionCall
from fastdecode.ops.checks import FP8, as_bytes

_LONGEST_DRAFT = 16  # tokens a row
_MOST_SPLIT_TOKENS = 512  # over all rows. A larger chunk of prompts fills the card without splitting its keys.
_LONGEST_TRIAL = 8192  # keys
_LARGEST_TRIAL_PAGE = 256  # keys


class Tiling(NamedTuple):
    """How `attention_decode` or `attention_prefill` is launched."""

    queries: int
    keys: int
    shares: int  # about how many to cut all rows' cached keys into
    least_tiles: int  # the fewest tiles of keys in a share
    warps: int
    stages: int


class _Call(AttentionCall):
    """A call, with the sizes and the kernel arguments that follow from it."""

    @property
    def page_size(self) -> int | None:
        """The kernels' PAGE_SIZE. It is None if a row has one page, so that a new capacity compiles nothing."""
        return None if self.capacity == self.keys.shape[2] else self.keys.shape[2]

    @property
    def visible(self) -> int:
        """The most keys that a query sees."""
        return min(self.window or self.capacity, self.capacity)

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
        """Whether the products run on tensor cores. In fp32 their operands fill registers, so tiles must be small."""
        return self.q.dtype != torch.float32 and self.keys.dtype in (self.q.dtype, FP8)

    @property
    def block_keys(self) -> int:
        """The number of keys in a tile: up to 16 KB of them, and as much of values."""
        return padded(8192 // self.block_dim, SMALLEST_DOT, 64) if self.tensor_cores else SMALLEST_DOT

    @property
    def block_heads(self) -> int:
        most = min(128, 8192 // self.block_dim) if self.tensor_cores else SMALLEST_DOT
        return padded(self.q.shape[3], SMALLEST_DOT, most)

    def cache_arguments(self) -> dict[str, object]:
        """What every kernel takes in order to rotate heads and to find a row's keys."""
        return dict(
            keys=as_bytes(self.keys),
            values=as_bytes(self.values),
            lengths=self.lengths,
            pages=self.pages,
            counts=self.counts,
            rotation=self.rotation,
            norm=(float(self.eps), float(self.offset)),
            pages_stride=strides(self.pages, 1)[0],
            pool_size=len(self.keys),
            capacity=self.capacity,
            KV_HEADS=self.k.shape[2],
            HEAD_DIM=self.k.shape[3],
            HALF=self.half,
            PAGE_SIZE=self.page_size,
            BLOCK_DIM=self.block_dim,
        )

    def token_arguments(self) -> dict[str, object]:
        """What the kernels for several tokens a row take in order to find them."""
        return dict(starts=self.starts, tokens=self.extent[1], total=self.k.shape[1])

    def new_key_arguments(self) -> dict[str, object]:
        return dict(k=self.k, v=self.v, k_norm=self.k_norm, k_strides=strides(self.k, 3), v_strides=strides(self.v, 3))

    def query_arguments(self) -> dict[str, object]:
        return dict(
            q=self.q,
            q_norm=self.q_norm,
            key_bias=self.key_bias,
            sinks=self.sinks,
            q_strides=strides(self.q, 4),
            scale=float(self.scale),
            cap=float(self.cap) or None,
            window=self.visible,
            positions=self.positions,
            GROUP=self.q.shape[3],
            OPERAND=operand_dtype(self.q, self.keys),
        )


def _by_shares(call: _Call, kernel: object, tiling: Tiling, **arguments: object) -> Tensor:
    """Launch `kernel` for each tile of queries and each share of the keys, and then merge the shares."""
    batch, tokens = call.extent
    kv_heads, group = call.q.shape[2:4]
    shares = Shares(call.q, batch, tokens * kv_heads * group, tiling.shares)
    launch(kernel, shares.grid(kv_heads * blocks(tokens * group, tiling.queries)))(
        **shares.arguments(),
        **(call.query_arguments() | call.cache_arguments() | arguments),
        LEAST_TILES=tiling.least_tiles,
        BLOCK_KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **register_budget(255),
    )
    return shares.merged(call.counts, call.starts, tokens)


def _shares(call: _Call, programs: int, programs_each: int) -> int:
    """How many shares give each multiprocessor `programs_each` programs, if a share takes `programs`."""
    return count_shares(len(call.lengths), programs_each * common.processors(call.q.device) // programs)


def _decode(call: _Call, tiling: Tiling) -> Tensor:
    arguments = call.new_key_arguments()
    if call.only_cached:  # the kernel's window counts the new token
        arguments |= dict(k=None, v=None, window=call.visible + 1)
    return _by_shares(call, attention_decode, tiling, **arguments, COMMIT=call.commit, BLOCK_HEADS=tiling.queries)


def _write(call: _Call, destination: dict[str, object]) -> None:
    batch, tokens = call.extent
    block_tokens = max(1, 2048 // call.block_dim)
    launch(attention_append, (batch * call.k.shape[2] * blocks(tokens, block_tokens),))(
        **call.new_key_arguments(), **destination, **call.token_arguments(), BLOCK_TOKENS=block_tokens
    )


def _prefill_tiling(call: _Call) -> Tiling:
    """Choose the tiles, shares and warps of `attention_prefill`.

    The choice changes only past a draft's length, and where the tokens of all rows pass a power of two. The kernel
    checks rely on that (`Shape.kind`).
    """
    batch, tokens = call.extent
    kv_heads, group = call.q.shape[2:4]
    hopper = common.is_hopper(call.q.device)
    draft = tokens <= _LONGEST_DRAFT
    stages = 3 if hopper else 2  # with two, a tile's first instruction waits for all of the next tile's loads
    if not call.tensor_cores:
        queries = SMALLEST_DOT
        warps = 4
        stages = 2
    elif call.block_dim > (256 if hopper else 128):
        queries = 32
        warps = 8
        stages = 2
    elif draft:
        queries = 64
        warps = 4 if call.block_dim <= 128 else 8
    else:
        queries = 128
        warps = 4 if hopper and call.block_dim <= 64 else 8
    shares = 1
    if draft or batch * tokens <= _MOST_SPLIT_TOKENS:
        programs = kv_heads * blocks(padded(tokens) * group, queries)
        shares = _shares(call, programs, programs_each=8 // warps)
    keys = call.block_keys
    if call.keys.dtype == FP8 and not hopper and call.block_dim == 128:
        keys = min(keys, 32)  # widening a full tile would spill registers
    return Tiling(queries, keys, shares, least_tiles=4, warps=warps, stages=stages)


def _with_queries_rotated(call: _Call) -> _Call:
    """The same call, after a launch that normalises and rotates its queries as if they were keys."""
    batch, tokens, kv_heads, group, head_dim = call.q.shape
    q = call.q.new_empty((batch, kv_heads, group, tokens, head_dim))
    as_keys = replace(call, k=call.q.flatten(2, 3), k_norm=call.q_norm)
    _write(as_keys, _buffers(as_keys, q, None))
    return replace(call, q=q.permute(0, 3, 1, 2, 4), rotation=None, q_norm=None)


def _buffers(call: _Call, keys: Tensor, values: Tensor | None) -> dict[str, object]:
    """The arguments with which `_write` fills these (batch, heads, T, head_dim) tensors instead of the cache."""
    return call.cache_arguments() | dict(
        keys=keys, values=values, lengths=None, capacity=call.k.shape[1], PAGE_SIZE=None
    )


def _prefill(call: _Call, tiling: Tiling) -> Tensor:
    """Attend from several tokens a row, and then write their keys and values to the cache.

    Until then they wait in buffers: in a ring cache they would overwrite keys that are still needed.
    """
    batch, tokens, kv_heads, _, head_dim = call.q.shape
    new_keys, new_values = (as_bytes(call.keys).new_empty((batch, kv_heads, tokens, head_dim)) for _ in range(2))
    _write(call, _buffers(call, new_keys, new_values))
    # Rotating a full tile of heads this wide would spill registers, so a launch before does it.
    wide = call.tensor_cores and call.block_dim > 128 and call.extent[1] > _LONGEST_DRAFT
    rotates_first = wide and (call.rotation is not None or call.q_norm is not None)
    # The largest tile of queries leaves too few registers for a full tile of keys that lies in several pages.
    crowded = call.block_dim == 128 and call.page_size is not None and call.page_size < call.block_keys
    out = _by_shares(
        _with_queries_rotated(call) if rotates_first else call,
        attention_prefill,
        tiling,
        new_keys=new_keys,
        new_values=new_values,
        **call.token_arguments(),
        BLOCK_QUERIES=tiling.queries,
        BLOCK_CACHED_KEYS=call.block_keys // 2 if crowded else tiling.keys,
    )
    if call.commit:
        _write(call, call.cache_arguments())
    return out


def _trial(call: _Call, span: int) -> tuning.Trial[Tiling]:
    """A call for the tuner to time: full rows of about `span` random keys, paged if the real call is."""
    batch, _, kv_heads, head_dim = call.k.shape
    page_size = min(call.page_size, _LARGEST_TRIAL_PAGE) if call.page_size else span
    columns = max(2, span // page_size) if call.page_size else 1

    def like(tensor: Tensor) -> Tensor:
        return tuning.noise(tensor.shape, tensor.dtype, tensor.device)

    keys = tuning.noise((batch * columns, kv_heads, page_size, head_dim), call.keys.dtype, call.keys.device)
    pages = torch.arange(len(keys), dtype=torch.int32, device=keys.device).view(batch, columns)
    scratch = replace(
        call,
        q=like(call.q),
        k=like(call.k),
        v=like(call.v),
        keys=keys,
        values=as_bytes(keys).flip(2).view(keys.dtype),
        lengths=torch.full_like(call.lengths, columns * page_size - 1),
        pages=None if call.pages is None else pages,
        counts=None if call.counts is None else torch.ones_like(call.counts),
        window=0,
    )
    state = [as_bytes(keys), as_bytes(scratch.values)]
    precision = {call.q.dtype, keys.dtype} - {FP8}  # every tiling rounds to FP8 alike
    return tuning.Trial(lambda tiling: _decode(scratch, tiling), tuple(precision), state)


def _choose(call: _Call) -> Tiling:
    batch, _, kv_heads, group, head_dim = call.q.shape
    warps = 8 if call.block_heads * call.block_dim > 4096 else 4
    stages = 3 if call.tensor_cores and call.block_heads < 64 else 2

    def tiling(programs_each: int) -> Tiling:
        shares = _shares(call, kv_heads * blocks(group, call.block_heads), programs_each)
        shares = min(shares, batch * blocks(padded(call.visible), call.block_keys))
        return Tiling(call.block_heads, call.block_keys, shares, least_tiles=1, warps=warps, stages=stages)

    key_bytes = 2 * batch * kv_heads * head_dim * call.keys.element_size()
    span = min(padded(call.visible, most=_LONGEST_TRIAL), max(1, tuning.SCRATCH_BYTES // key_bytes))
    dtypes = (call.q.dtype, call.keys.dtype)
    key = ("attention", tuple(call.q.shape), span, call.page_size, dtypes, call.key_bias is not None)
    # A program with narrow heads loads less, so by default two share a multiprocessor.
    candidates = (tiling(1 if call.block_dim >= 128 else 2), tiling(1), tiling(2), tiling(4))
    return tuning.choose(key, candidates, call.q.device, lambda: _trial(call, span))


def attention(call: AttentionCall) -> Tensor:
    """Launch attention: at most two kernels for one token a row, and five for more."""
    call = _Call(**vars(call))
    if call.q.shape[1] == 1 and call.starts is None:
        return _decode(call, _choose(call))
    return _prefill(call, _prefill_tiling(call))


def append(call: AppendCall) -> None:
    """Write the new keys and values to the cache, in one launch."""
    call = _Call(**vars(call), q=call.k[:, :, :, None], scale=1.0)  # only the sizes of q are used
    _write(call, call.cache_arguments())
