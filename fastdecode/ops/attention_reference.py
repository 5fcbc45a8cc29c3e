"""Attention in plain torch. `ops/attention.py` has the contract.

Off the CPU it reads no tensor's value on the host, so that a CUDA graph can hold it.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastdecode.ops import norm
from fastdecode.ops.checks import valid_tokens, wide

if TYPE_CHECKING:
    from fastdecode.ops.attention import AppendCall, AttentionCall

_SCORES_AT_ONCE = 1 << 24  # bounds the memory of the scores, whatever the capacity


def _table(call: "AppendCall") -> Tensor:
    return torch.arange(len(call.keys), device=call.keys.device)[:, None] if call.pages is None else call.pages.long()


def _exists(page: Tensor, keys: Tensor) -> Tensor:
    return (page >= 0) & (page < keys.shape[0])


def _prepare(call: "AppendCall", x: Tensor, weight: Tensor | None) -> Tensor:
    """Normalise each head if there is a weight for that, and rotate it."""
    x = wide(x)
    if weight is not None:
        x = norm.reference(norm.NormCall(x=x, weight=weight, eps=call.eps, offset=call.offset, backend=call.backend))
    if call.rotation is None:
        return x
    half = call.rotation.shape[-1]
    cos, sin = call.rotation.view(*x.shape[:2], *[1] * (x.dim() - 3), 2, half).unbind(-2)
    first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def attention(call: "AttentionCall") -> Tensor:
    q = call.q
    keys = call.keys
    batch, tokens, kv_heads, group, _ = q.shape
    table = _table(call)
    page_size = keys.shape[2]
    window = min(call.window or call.capacity, call.capacity)
    queries = _prepare(call, q, call.q_norm) * call.scale
    new_keys = _prepare(call, call.k, call.k_norm)
    live = _exists(table[:, :1], keys)
    valid = valid_tokens(call.counts, q) & live
    start = call.lengths.clamp(min=0).long()[:, None] * live
    # A CPU can look at the lengths for free. Elsewhere that would synchronise, so every place is read.
    filled = min(call.capacity, int(start.max())) if q.is_cpu else call.capacity
    places = torch.arange(filled, device=q.device)
    page = table[:, places // page_size].clamp(0, keys.shape[0] - 1)
    old = start - 1 - (start - 1 - places) % call.capacity  # the position in each place, negative if it is empty
    new = start + torch.arange(tokens, device=q.device)
    position = torch.cat([old, new], dim=1)
    present = torch.cat([(old >= 0) & (old > start - window), valid], dim=1)[:, :, None, None]
    all_keys, all_values = (
        torch.cat([cache[page, :, places % page_size], fresh.to(cache.dtype)], 1).where(present, 0).to(queries.dtype)
        for cache, fresh in ((keys, new_keys), (call.values, call.v))
    )

    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    block = max(1, _SCORES_AT_ONCE // (batch * kv_heads * group * (filled + tokens)))
    for first in range(0, tokens, block):
        part = slice(first, first + block)
        scores = torch.einsum("btkgd,bskd->bkgts", queries[:, part], all_keys)
        if call.cap:
            scores = (scores / call.cap).tanh() * call.cap
        if call.key_bias is not None:
            bias = call.key_bias[:, position.clamp(0, call.key_bias.shape[1] - 1)]
            scores = scores + bias.transpose(0, 1).reshape(batch, kv_heads, group, 1, -1)
        age = new[:, part, None] - position[:, None]
        visible = (age >= 0) & (age < window) & (position >= 0)[:, None]
        scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
        if call.sinks is not None:
            scores = torch.cat([scores, call.sinks.view(kv_heads, group, 1, 1).expand(*scores.shape[:4], 1)], dim=-1)
        weights = scores.softmax(-1)[..., : position.shape[1]]
        mixed = torch.einsum("bkgts,bskd->btkgd", weights, all_values)
        out[:, part] = mixed.where(valid[:, part, None, None, None], 0)

    if call.commit:
        _write(call, new_keys)
    return out


def append(call: "AppendCall") -> None:
    _write(call, _prepare(call, call.k, call.k_norm))


def _write(call: "AppendCall", new_keys: Tensor) -> None:
    keys = call.keys
    table = _table(call)
    page_size = keys.shape[2]
    valid = valid_tokens(call.counts, call.k) & _exists(table[:, :1], keys)
    token = torch.arange(call.k.shape[1], device=call.k.device)
    place = (call.lengths.clamp(min=0).long()[:, None] + token) % call.capacity
    page = table.gather(1, place // page_size)
    overwritten = token < valid.sum(1, keepdim=True) - call.capacity  # by a later token of this call
    written = (valid & ~overwritten & _exists(page, keys)).flatten()
    # Leaving out the other tokens would synchronise, so each repeats the first write instead. If there is no write at
    # all, one place is given the contents that it has.
    source = torch.arange(len(written), device=call.k.device).where(written, written.int().argmax())
    page = page.flatten()[source].clamp(0, keys.shape[0] - 1)
    within = place.flatten()[source] % page_size
    for cache, fresh in ((keys, new_keys), (call.values, call.v)):
        chosen = fresh.flatten(0, 1)[source].to(cache.dtype)
        cache[page, :, within] = chosen.where(written.any(), cache[page, :, within])
