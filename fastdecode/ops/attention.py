"""Causal attention on top of a KV cache, with RoPE and the cache write."""

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops import norm as norm_op
from fastdecode.ops.checks import FLOAT32, INT32, Check, as_activation, packed, valid_tokens, wide
from fastdecode.ops.public import public
from fastdecode.ops.registry import choose_backend, like_first, register, triton_kernels

_SCORES_AT_ONCE = 1 << 24  # bounds the reference's memory, whatever the capacity
_LARGEST_SCALE = 1e20  # scores must stay above -1e30, where the kernels start their search for the largest


def _prepare(x: Tensor, rotation: Tensor | None, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    x = wide(x) if weight is None else norm_op.reference(wide(x), None, weight, None, eps, 1, False, offset=offset)
    if rotation is None:
        return x
    half = rotation.shape[-1]
    cos, sin = rotation.view(*x.shape[:2], *[1] * (x.dim() - 3), 2, half).unbind(-2)
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def reference(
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
) -> Tensor:
    batch, tokens, kv_heads, group, _ = q.shape
    capacity = keys.shape[2]
    window = min(window or capacity, capacity)
    queries = _prepare(q, rotation, q_norm, eps, offset) * scale
    new_keys = _prepare(k, rotation, k_norm, eps, offset).to(keys.dtype).transpose(1, 2)
    new_values = v.to(values.dtype).transpose(1, 2)
    valid = valid_tokens(counts, q)
    start = lengths.clamp(min=0).long()[:, None]
    end = start + valid.sum(1, keepdim=True)
    # A CPU can look at the lengths for free. Elsewhere that would synchronise, so every slot is read.
    filled = min(capacity, int(end.max())) if q.is_cpu else capacity
    slots = torch.arange(filled, device=q.device)
    old = start - 1 - (start - 1 - slots) % capacity  # the position in each slot, negative if empty
    new = start + torch.arange(tokens, device=q.device)
    position = torch.cat([old, new], dim=1)
    present = torch.cat([old >= 0, valid], dim=1)[:, None, :, None]
    all_keys = torch.cat([keys[:, :, :filled], new_keys], dim=2).where(present, 0).to(queries.dtype)
    all_values = torch.cat([values[:, :, :filled], new_values], dim=2).where(present, 0).to(queries.dtype)

    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    block = max(1, _SCORES_AT_ONCE // (batch * kv_heads * group * (filled + tokens)))
    for first in range(0, tokens, block):
        part = slice(first, first + block)
        scores = torch.einsum("btkgd,bksd->bkgts", queries[:, part], all_keys)
        if cap:
            scores = (scores / cap).tanh() * cap
        if key_bias is not None:
            bias = key_bias[:, position.clamp(0, key_bias.shape[1] - 1)]
            scores = scores + bias.transpose(0, 1).reshape(batch, kv_heads, group, 1, -1)
        age = new[:, part, None] - position[:, None]
        visible = (age >= 0) & (age < window) & (position >= 0)[:, None]
        weights = scores.masked_fill(~visible[:, None, None], -torch.inf).softmax(-1)
        mixed = torch.einsum("bkgts,bksd->btkgd", weights, all_values)
        out[:, part] = mixed.where(valid[:, part, None, None, None], 0)

    if commit:
        append_reference(k, v, keys, values, lengths, counts, rotation, k_norm, eps, offset)
    return out


def append_reference(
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
) -> None:
    capacity, start = keys.shape[2], lengths.clamp(min=0).long()[:, None]
    end = start + valid_tokens(counts, k).sum(1, keepdim=True)
    filled = min(capacity, int(end.max())) if k.is_cpu else capacity
    slots = torch.arange(filled, device=k.device)
    token = end - 1 - (end - 1 - slots) % capacity - start  # the new token that ends up in each slot, if any
    written = (token >= 0)[:, None, :, None]
    source = token.clamp(min=0)[:, None, :, None]
    for cache, new in ((keys, _prepare(k, rotation, k_norm, eps, offset)), (values, v)):
        fresh = new.to(cache.dtype).transpose(1, 2)
        cache[:, :, :filled] = fresh.take_along_dim(source, dim=2).where(written, cache[:, :, :filled])


def _check_new(
    check: Check,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    counts: Tensor | None,
    rotation: Tensor | None,
    k_norm: Tensor | None,
) -> None:
    check.tensor("k", k, ("batch", "T", "kv_heads", "head_dim"), check.activations)
    batch, tokens, kv_heads, head_dim = k.shape
    check.tensor("v", v, k.shape, check.activations)
    check.tensor("key_cache", keys, (batch, kv_heads, "capacity", head_dim), layout="contiguous")
    check.tensor("value_cache", values, keys.shape, (keys.dtype,), "contiguous")
    check.tensor("lengths", lengths, (batch,), INT32)
    check.tensor("counts", counts, (batch,), INT32)
    check.tensor("rotation", rotation, (batch, tokens, 2, "half"), FLOAT32, "contiguous")
    check.tensor("k_norm", k_norm, (head_dim,))
    rotated = 0 if rotation is None else 2 * rotation.shape[3]
    check.that(rotated <= head_dim, f"at most {head_dim} channels can be rotated, got {rotated}")


@register(fake=lambda *_: None, mutates=("keys", "values"))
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
    backend: str,
) -> None:
    """Change the cache as `attention` does, and attend to nothing."""
    tensors = (k, v, keys, values, lengths, counts, rotation)
    _check_new(Check("append", k, backend), *tensors, k_norm)
    if backend == "native":  # k stands in for the result and for the queries, which are never touched
        scalars = [1.0, 0, 0.0, True, eps, 1, False, 1.0, offset]
        native.call("append", k, [k[:, :, :, None], *tensors, None, None, k_norm], scalars)
    else:
        (triton_kernels("attention").append if backend == "triton" else append_reference)(*tensors, k_norm, eps, offset)


@register(fake=like_first, mutates=("keys", "values"))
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
    backend: str,
    commit: bool = True,
    cap: float = 0.0,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    """Attend from T new tokens a row to the cache and to each other, and if `commit` append them to the cache.

    q and the result: (batch, T, kv_heads, group, head_dim). k, v: (batch, T, kv_heads, head_dim).
    keys, values: (batch, kv_heads, capacity, head_dim), mutated. Position p lives in slot p % capacity; slots that
        hold no position may hold anything, NaN included. New keys and values are rounded to the cache's dtype
        before use, so the result doesn't depend on how the text is cut into calls.
    lengths: (batch,) tokens already cached, not advanced here. counts: (batch,) real tokens, which come first in
        their row. Padding changes nothing and gives zeros. Both are clamped, so no value reaches outside a buffer.
    rotation: (batch, T, 2, half), cos then sin. It rotates channel i with i + half, and leaves those past 2·half.
    key_bias: (heads, positions), added to the scaled score of the key at that position (clamped to the table).
    window: a query sees min(window, capacity) keys, its own included. 0 means the capacity.
    cap: unless it is 0, a scaled score becomes cap·tanh(score / cap), before its bias.
    q_norm, k_norm: (head_dim,), the weights, less `offset`, of an RMSNorm of each head before it is rotated.
    """
    check = Check("attention", q, backend)
    check.tensor("q", q, ("batch", "T", "kv_heads", "group", "head_dim"), check.activations)
    batch, tokens, kv_heads, group, head_dim = q.shape
    check.tensor("k", k, (batch, tokens, kv_heads, head_dim), check.activations)
    _check_new(check, k, v, keys, values, lengths, counts, rotation, k_norm)
    check.tensor("q_norm", q_norm, (head_dim,))
    check.tensor("key_bias", key_bias, (kv_heads * group, "positions"), FLOAT32, "contiguous")
    check.that(window >= 0, f"window must not be negative, got {window}")
    window = min(window, keys.shape[2])
    tensors = (q, k, v, keys, values, lengths, counts, rotation, key_bias)
    if backend == "native":
        scalars = [scale, window, cap, commit, eps, 1, False, 1.0, offset]
        return native.call("attention", native.empty(q.shape), [*tensors, q_norm, k_norm], scalars)
    run = triton_kernels("attention").attention if backend == "triton" else reference
    return run(*tensors, scale, window, commit, cap, q_norm, k_norm, eps, offset)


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
    key_cache, value_cache: (batch, kv_heads, capacity, head_dim), mutated; position p lives in slot p % capacity.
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
    new = (as_activation(tensor, backend) for tensor in (q.unflatten(2, (k.shape[2], -1)), k, v))
    queries, new_keys, new_values = new
    state = (key_cache, value_cache, packed(lengths), packed(counts))
    scale = head_dim**-0.5 if scale is None else scale
    check.that(abs(scale) <= _LARGEST_SCALE, f"scale must lie within ±{_LARGEST_SCALE}, got {scale}")
    window = min(window or 0, key_cache.shape[2])
    out = attention(queries, new_keys, new_values, *state, rotation, None, scale, window, backend)
    return out.flatten(2, 3).to(q.dtype)
