"""Causal attention on top of a paged KV cache, with RoPE and the cache write."""

from typing import Any

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops import attention_reference
from fastdecode.ops.checks import FLOAT32, INT32, Check, as_activation, packed
from fastdecode.ops.public import public
from fastdecode.ops.registry import choose_backend, register, triton_kernels

SMALLEST_PAGE = 16  # of a row that has several; csrc/attention.h has the same
_LARGEST_SCALE = 1e20  # scores must stay above -1e30, where the kernels start their search for the largest


def _check_cache(
    check: Check, *, k: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, pages: Tensor | None
) -> None:
    batch, _, kv_heads, head_dim = k.shape
    shape = (batch, kv_heads, "capacity", head_dim) if pages is None else ("pages", kv_heads, "page_size", head_dim)
    check.tensor("key_cache", keys, shape, layout="contiguous")
    check.tensor("value_cache", values, keys.shape, (keys.dtype,), "contiguous")
    check.tensor("lengths", lengths, (batch,), INT32)
    check.tensor("pages", pages, (batch, "n"), INT32)
    if pages is not None and pages.shape[1] > 1:
        size = keys.shape[2]
        check.that(
            size >= SMALLEST_PAGE and size.bit_count() == 1,
            f"with several pages a row, the page size must be a power of two from {SMALLEST_PAGE} up, got {size}",
        )


def _check_new(
    check: Check, *, k: Tensor, v: Tensor, counts: Tensor | None, rotation: Tensor | None, k_norm: Tensor | None
) -> None:
    check.tensor("k", k, ("batch", "T", "kv_heads", "head_dim"), check.activations)
    batch, tokens, _, head_dim = k.shape
    check.tensor("v", v, k.shape, check.activations)
    check.tensor("counts", counts, (batch,), INT32)
    check.tensor("rotation", rotation, (batch, tokens, 2, "half"), FLOAT32, "contiguous")
    check.tensor("k_norm", k_norm, (head_dim,))
    rotated = 0 if rotation is None else 2 * rotation.shape[3]
    check.that(rotated <= head_dim, f"at most {head_dim} channels can be rotated, got {rotated}")


def _run_native(
    name: str,
    *,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    pages: Tensor | None,
    counts: Tensor | None,
    rotation: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    offset: float,
    key_bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    scale: float = 1.0,
    window: int = 0,
    cap: float = 0.0,
    commit: bool = True,
    sinks: Tensor | None = None,
) -> Tensor:
    """Lists the arguments in the order in which csrc/attention.cpp reads them. The last five scalars are a `Norm`'s."""
    tensors = [q, k, v, keys, values, lengths, counts, rotation, key_bias, q_norm, k_norm, pages, sinks]
    return native.call(name, out, tensors, [scale, window, cap, commit, eps, 1, False, 1.0, offset])


def _no_result() -> None:
    return None


def _like_queries(q: Tensor) -> Tensor:
    return q.new_empty(q.shape)


@register(fake=_no_result, mutates=("keys", "values"))
def append(
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    backend: str,
    pages: Tensor | None = None,
    counts: Tensor | None = None,
    rotation: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> None:
    """Write new keys and values to the cache as `attention` does, without attending."""
    check = Check("append", k, backend)
    _check_new(check, k=k, v=v, counts=counts, rotation=rotation, k_norm=k_norm)
    _check_cache(check, k=k, keys=keys, values=values, lengths=lengths, pages=pages)
    arguments: dict[str, Any] = dict(k=k, v=v, keys=keys, values=values, lengths=lengths, pages=pages, counts=counts)
    arguments.update(rotation=rotation, k_norm=k_norm, eps=eps, offset=offset)
    if backend == "native":  # it takes its sizes from the queries, and touches neither them nor the result
        _run_native("append", out=k, q=k[:, :, :, None], **arguments)
    else:
        (triton_kernels("attention") if backend == "triton" else attention_reference).append(**arguments)


@register(fake=_like_queries, mutates=("keys", "values"))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    scale: float,
    backend: str,
    pages: Tensor | None = None,
    counts: Tensor | None = None,
    rotation: Tensor | None = None,
    key_bias: Tensor | None = None,
    window: int = 0,
    commit: bool = True,
    cap: float = 0.0,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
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
    check = Check("attention", q, backend)
    check.tensor("q", q, ("batch", "T", "kv_heads", "group", "head_dim"), check.activations)
    batch, tokens, kv_heads, group, head_dim = q.shape
    check.tensor("k", k, (batch, tokens, kv_heads, head_dim), check.activations)
    _check_new(check, k=k, v=v, counts=counts, rotation=rotation, k_norm=k_norm)
    _check_cache(check, k=k, keys=keys, values=values, lengths=lengths, pages=pages)
    check.tensor("q_norm", q_norm, (head_dim,))
    check.tensor("sinks", sinks, (kv_heads * group,))
    check.tensor("key_bias", key_bias, (kv_heads * group, "positions"), FLOAT32, "contiguous")
    check.that(window >= 0, f"window must not be negative, got {window}")
    window = min(window, attention_reference.capacity_of(keys, pages))
    arguments: dict[str, Any] = dict(q=q, k=k, v=v, keys=keys, values=values, lengths=lengths, pages=pages)
    arguments.update(counts=counts, rotation=rotation, key_bias=key_bias, scale=scale, window=window, commit=commit)
    arguments.update(cap=cap, q_norm=q_norm, k_norm=k_norm, eps=eps, offset=offset, sinks=sinks)
    if backend == "native":
        return _run_native("attention", out=native.empty(q.shape), **arguments)
    run = triton_kernels("attention").attention if backend == "triton" else attention_reference.attention
    return run(**arguments)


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
        lengths=packed(lengths),
        counts=packed(counts),
        rotation=rotation,
        scale=scale,
        window=min(window or 0, key_cache.shape[2]),
        backend=backend,
    )
    return out.flatten(2, 3).to(q.dtype)
