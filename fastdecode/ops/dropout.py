"""Dropout whose masks are a hash of each row's seed and each token's position, so that it keeps no state."""

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check, wide
from fastdecode.ops.registry import like_x, register, triton_kernels

_LEVELS = 1 << 24  # of a random number
_WORD = (1 << 32) - 1


def _scrambled(bits: Tensor) -> Tensor:
    """A hash of the low 32 bits, in which each of them changes each bit of the result about half the time."""
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & _WORD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & _WORD
    return bits ^ (bits >> 15)


def _draws(x: Tensor, seeds: Tensor, lengths: Tensor, site: int) -> Tensor:
    """An integer below `_LEVELS` for each element of x."""
    positions = lengths[:, None] + torch.arange(x.shape[1], device=x.device)
    keys = _scrambled(_scrambled(_scrambled(seeds.long()) + site)[:, None] + positions)
    return _scrambled(keys[:, :, None] + torch.arange(x.shape[2], device=x.device)) >> 8


@register(fake=like_x)
def dropout(x: Tensor, seeds: Tensor, lengths: Tensor, site: int, rate: float, backend: str) -> Tensor:
    """Multiply each element of x (batch, T, width) by 0 with the probability `rate`, and else by 1 / (1 - rate).

    seeds, lengths: (batch,). Token t of a row is at position lengths[row] + t. `site` tells a model's dropouts apart.
    A replayed step has new lengths, and so new masks. A token has the same mask in a prefill, a step and a draft.
    """
    check = Check("dropout", x, backend)
    check.tensor("x", x, ("batch", "T", "width"), check.activations)
    check.tensor("seeds", seeds, x.shape[:1], INT32)
    check.tensor("lengths", lengths, x.shape[:1], INT32)
    check.that(0 <= rate <= 1, f"rate must be from 0 to 1, got {rate}")
    check.that(0 <= site < 1 << 31, f"site must be from 0 to 2**31 - 1, got {site}")
    threshold = round(rate * _LEVELS)
    gain = 1 / (1 - rate) if rate < 1 else 0.0
    if backend == "native":
        return native.call("dropout", native.empty(x.shape), [x, seeds, lengths], scalars=[site, threshold, gain])
    if backend == "triton":
        return triton_kernels("dropout").dropout_into(
            out=x.new_empty(x.shape), x=x, seeds=seeds, lengths=lengths, site=site, threshold=threshold, gain=gain
        )
    kept = _draws(x, seeds, lengths, site) >= threshold
    return (wide(x) * kept * gain).to(x.dtype).contiguous()
