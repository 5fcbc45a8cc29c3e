"""Causal attention on top of a paged KV cache, with RoPE and the cache write."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops import attention_reference
from fastdecode.ops.checks import FLOAT32, INT32, Check, as_activation, contiguous
from fastdecode.ops.public import public
from fastdecode.ops.registry import choose_backend, like_x, register, takes, triton_kernels

SMALLEST_PAGE = 16  # of a row that has several; csrc/attention.h has the same
_LARGEST_SCALE = 1e20  # scores must stay above -1e30, where the kernels start their search for the largest


@dataclass(kw_only=True)
class AppendCall:
    """Write new keys and values to the cache without attending. `AttentionCall` describes the fields."""

    k: Tensor
    v: Tensor
    keys: Tensor
    values: Tensor
    lengths: Tensor
    pages: Tensor | None = None
    counts: Tensor | None = None
    rotation: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0
    backend: str

    @property
    def capacity(self) -> int:
        """How many keys a row can hold."""
        return self.keys.shape[2] * (1 if self.pages is None else self.pages.shape[1])


@dataclass(kw_only=True)
class AttentionCall(AppendCall):
    """Attend from T new tokens a row to the cache and to each other, and if `commit` append them to the cache.

    q and the result: (batch, T, kv_heads, group, head_dim). k, v: (batch, T, kv_heads, head_dim).
    keys, values: (any number of pages, kv_heads, page_size, head_dim), mutated. New keys and values are rounded to the
        cache's dtype before use, so the result doesn't depend on how the text is cut into calls.
    pages: (batch, n), each row's pages in order. Without it, row i has page i alone. If n > 1, page_size is a power of
        two from 16 up. A row's capacity is n·page_size. Position p has the place s = p % capacity, which lies at
        keys[pages[row, s // page_size], :, s % page_size]. A place that holds no position may hold anything, NaN
        included, and so may an entry that holds none, except the first. Rows may share the pages that none writes.
        A row whose first entry is out of range is skipped: it gives zeros, and the cache is neither read nor written.
        Through a later entry that is out of range nothing is written, and the nearest page is read.
    lengths: (batch,) tokens already cached, not advanced here. counts: (batch,) real tokens, which come first in
        their row. Padding changes nothing and gives zeros. Both are clamped, so no value reaches outside a buffer.
    rotation: (batch, T, 2, half), cos then sin. It rotates channel i with i + half, and leaves those past 2·half.
    key_bias: (heads, positions), added to the scaled score of the key at that position (clamped to the table).
    window: a query sees min(window, capacity) keys, its own included. 0 means the capacity.
    cap: unless it is 0, a scaled score becomes cap·tanh(score / cap), before its bias.
    q_norm, k_norm: (head_dim,). Each head gets an RMSNorm before it is rotated, whose weight is this plus `offset`.
    sinks: (heads,), a further score in each head's softmax, whose value is zero.
    """

    q: Tensor
    scale: float
    key_bias: Tensor | None = None
    window: int = 0
    commit: bool = True
    cap: float = 0.0
    q_norm: Tensor | None = None
    sinks: Tensor | None = None


def _check_keys(check: Check, call: AppendCall) -> None:
    check.tensor("k", call.k, ("batch", "T", "kv_heads", "head_dim"), check.activations)
    batch, tokens, kv_heads, head_dim = call.k.shape
    check.tensor("v", call.v, call.k.shape, check.activations)
    check.tensor("counts", call.counts, (batch,), INT32)
    check.tensor("rotation", call.rotation, (batch, tokens, 2, "half"), FLOAT32, "contiguous")
    check.tensor("k_norm", call.k_norm, (head_dim,))
    rotated = 0 if call.rotation is None else 2 * call.rotation.shape[3]
    check.that(rotated <= head_dim, f"at most {head_dim} channels can be rotated, got {rotated}")
    paged = call.pages is not None
    shape = ("pages", kv_heads, "page_size", head_dim) if paged else (batch, kv_heads, "capacity", head_dim)
    check.tensor("key_cache", call.keys, shape, layout="contiguous")
    check.tensor("value_cache", call.values, call.keys.shape, (call.keys.dtype,), "contiguous")
    check.tensor("lengths", call.lengths, (batch,), INT32)
    check.tensor("pages", call.pages, (batch, "n"), INT32)
    if (size := call.keys.shape[2]) < call.capacity:
        check.that(
            size >= SMALLEST_PAGE and size.bit_count() == 1,
            f"with several pages a row, the page size must be a power of two from {SMALLEST_PAGE} up, got {size}",
        )


def _run_native(name: str, call: AttentionCall, out: Tensor) -> Tensor:
    """csrc/attention.cpp reads both lists in this order. The last five scalars are those of its `Norm`."""
    tensors = [call.q, call.k, call.v, call.keys, call.values, call.lengths, call.counts, call.rotation]
    tensors += [call.key_bias, call.q_norm, call.k_norm, call.pages, call.sinks]
    scalars = [call.scale, call.window, call.cap, call.commit, call.eps, 1, False, 1.0, call.offset]
    return native.call(name, out, tensors, scalars)


@register(mutates=("keys", "values"))
@takes(AppendCall)
def append(call: AppendCall) -> None:
    _check_keys(Check("append", call.k, call.backend), call)
    if call.backend == "native":  # it takes its sizes from the queries, and touches neither them nor the result
        _run_native("append", AttentionCall(**vars(call), q=call.k[:, :, :, None], scale=1.0), out=call.k)
    else:
        (triton_kernels("attention") if call.backend == "triton" else attention_reference).append(call)


@register(fake=lambda q: like_x(q), mutates=("keys", "values"))
@takes(AttentionCall)
def attention(call: AttentionCall) -> Tensor:
    check = Check("attention", call.q, call.backend)
    check.tensor("q", call.q, ("batch", "T", "kv_heads", "group", "head_dim"), check.activations)
    batch, tokens, kv_heads, group, head_dim = call.q.shape
    check.tensor("k", call.k, (batch, tokens, kv_heads, head_dim), check.activations)
    _check_keys(check, call)
    check.tensor("q_norm", call.q_norm, (head_dim,))
    check.tensor("sinks", call.sinks, (kv_heads * group,))
    check.tensor("key_bias", call.key_bias, (kv_heads * group, "positions"), FLOAT32, "contiguous")
    check.that(call.window >= 0, f"window must not be negative, got {call.window}")
    call.window = min(call.window, call.capacity)
    if call.backend == "native":
        return _run_native("attention", call, out=native.empty(call.q.shape))
    return (triton_kernels("attention") if call.backend == "triton" else attention_reference).attention(call)


@public(mutates=("key_cache", "value_cache"))
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    *,
    counts: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal grouped-query attention of T new tokens a row, which are rotated and written to a ring cache.

    q and the result: (batch, T, heads, head_dim). k, v: (batch, T, kv_heads, head_dim).
    key_cache, value_cache: (batch, kv_heads, capacity, head_dim), mutated; position p lies at index p % capacity.
    lengths: (batch,) int32, tokens already cached; the caller advances it. counts: (batch,) int32, real tokens a row.
    cos, sin: (batch, T, half), rotating channel i with i + half. A window of W keys includes the current one.
    """
    check = Check("cached_attention", q)
    backend = choose_backend(backend, q.device)
    check.tensor("q", q, ("batch", "T", "heads", "head_dim"), layout="any")
    batch, tokens, heads, head_dim = q.shape
    check.tensor("k", k, (batch, tokens, "kv_heads", head_dim), layout="any")
    check.tensor("v", v, k.shape, layout="any")
    check.that(heads % k.shape[2] == 0, f"the {k.shape[2]} KV heads must divide the {heads} query heads (see k and q)")
    check.tensor("key_cache", key_cache, (batch, k.shape[2], "capacity", head_dim), layout="contiguous")
    check.that((cos is None) == (sin is None), "cos and sin must be given together")
    check.that(window is None or window > 0, f"window must be positive or None, got {window}")
    rotation = None
    if cos is not None and sin is not None:
        check.tensor("cos", cos, (batch, tokens, "half"), layout="any")
        check.tensor("sin", sin, cos.shape, layout="any")
        rotated = 2 * cos.shape[2]
        check.that(rotated <= head_dim, f"cos and sin can rotate at most {head_dim} channels of q, got {rotated}")
        rotation = torch.stack([cos, sin], dim=2).float().contiguous()
    scale = head_dim**-0.5 if scale is None else scale
    check.that(abs(scale) <= _LARGEST_SCALE, f"scale must lie within ±{_LARGEST_SCALE}, got {scale}")
    out = attention(
        q=as_activation(q.unflatten(2, (k.shape[2], -1)), backend),
        k=as_activation(k, backend),
        v=as_activation(v, backend),
        keys=key_cache,
        values=value_cache,
        lengths=contiguous(lengths),
        counts=contiguous(counts),
        rotation=rotation,
        scale=scale,
        window=min(window or 0, key_cache.shape[2]),
        backend=backend,
    )
    return out.flatten(2, 3).to(q.dtype)
