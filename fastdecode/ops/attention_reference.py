"""Attention in plain torch. `ops/attention.py` has the contract.

Off the CPU it reads no tensor's value on the host, so that a CUDA graph can hold it.
"""

import torch
from torch import Tensor

from fastdecode.ops import norm as norm_op
from fastdecode.ops.checks import valid_tokens, wide

_SCORES_AT_ONCE = 1 << 24  # bounds the memory of the scores, whatever the capacity


def capacity_of(keys: Tensor, pages: Tensor | None) -> int:
    """How many keys a row can hold."""
    return keys.shape[2] * (1 if pages is None else pages.shape[1])


def _table(keys: Tensor, pages: Tensor | None) -> Tensor:
    return torch.arange(keys.shape[0], device=keys.device)[:, None] if pages is None else pages.long()


def _exists(page: Tensor, keys: Tensor) -> Tensor:
    return (page >= 0) & (page < keys.shape[0])


def _prepare(x: Tensor, *, rotation: Tensor | None, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    """Normalise each head if there is a weight for that, and rotate it."""
    x = wide(x) if weight is None else norm_op.reference(x=wide(x), weight=weight, eps=eps, offset=offset)
    if rotation is None:
        return x
    half = rotation.shape[-1]
    cos, sin = rotation.view(*x.shape[:2], *[1] * (x.dim() - 3), 2, half).unbind(-2)
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def attention(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    scale: float,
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
    batch, tokens, kv_heads, group, _ = q.shape
    table, page_size, capacity = _table(keys, pages), keys.shape[2], capacity_of(keys, pages)
    window = min(window or capacity, capacity)
    queries = _prepare(q, rotation=rotation, weight=q_norm, eps=eps, offset=offset) * scale
    new_keys = _prepare(k, rotation=rotation, weight=k_norm, eps=eps, offset=offset)
    live = _exists(table[:, :1], keys)
    valid = valid_tokens(counts, q) & live
    start = lengths.clamp(min=0).long()[:, None] * live
    # A CPU can look at the lengths for free. Elsewhere that would synchronise, so every place is read.
    filled = min(capacity, int(start.max())) if q.is_cpu else capacity
    places = torch.arange(filled, device=q.device)
    page = table[:, places // page_size].clamp(0, keys.shape[0] - 1)
    old = start - 1 - (start - 1 - places) % capacity  # the position in each place, negative if it is empty
    new = start + torch.arange(tokens, device=q.device)
    position = torch.cat([old, new], dim=1)
    present = torch.cat([(old >= 0) & (old > start - window), valid], dim=1)[:, :, None, None]
    all_keys, all_values = (
        torch.cat([cache[page, :, places % page_size], fresh.to(cache.dtype)], 1).where(present, 0).to(queries.dtype)
        for cache, fresh in ((keys, new_keys), (values, v))
    )

    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    block = max(1, _SCORES_AT_ONCE // (batch * kv_heads * group * (filled + tokens)))
    for first in range(0, tokens, block):
        part = slice(first, first + block)
        scores = torch.einsum("btkgd,bskd->bkgts", queries[:, part], all_keys)
        if cap:
            scores = (scores / cap).tanh() * cap
        if key_bias is not None:
            bias = key_bias[:, position.clamp(0, key_bias.shape[1] - 1)]
            scores = scores + bias.transpose(0, 1).reshape(batch, kv_heads, group, 1, -1)
        age = new[:, part, None] - position[:, None]
        visible = (age >= 0) & (age < window) & (position >= 0)[:, None]
        scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(kv_heads, group, 1, 1).expand(*scores.shape[:4], 1)], dim=-1)
        weights = scores.softmax(-1)[..., : position.shape[1]]
        mixed = torch.einsum("bkgts,bskd->btkgd", weights, all_values)
        out[:, part] = mixed.where(valid[:, part, None, None, None], 0)

    if commit:
        append(k=new_keys, v=v, keys=keys, values=values, lengths=lengths, pages=pages, counts=counts)
    return out


def append(
    *,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    pages: Tensor | None = None,
    counts: Tensor | None = None,
    rotation: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> None:
    table, page_size, capacity = _table(keys, pages), keys.shape[2], capacity_of(keys, pages)
    valid = valid_tokens(counts, k) & _exists(table[:, :1], keys)
    token = torch.arange(k.shape[1], device=k.device)
    place = (lengths.clamp(min=0).long()[:, None] + token) % capacity
    page = table.gather(1, place // page_size)
    overwritten = token < valid.sum(1, keepdim=True) - capacity  # by a later token of this call
    written = (valid & ~overwritten & _exists(page, keys)).flatten()
    # Leaving out the other tokens would synchronise, so each repeats the first write instead. If there is no write at
    # all, one place is given the contents that it has.
    source = torch.arange(len(written), device=k.device).where(written, written.int().argmax())
    page, within = page.flatten()[source].clamp(0, keys.shape[0] - 1), place.flatten()[source] % page_size
    new_keys = _prepare(k, rotation=rotation, weight=k_norm, eps=eps, offset=offset)
    for cache, fresh in ((keys, new_keys), (values, v)):
        chosen = fresh.flatten(0, 1)[source].to(cache.dtype)
        cache[page, :, within] = chosen.where(written.any(), cache[page, :, within])
