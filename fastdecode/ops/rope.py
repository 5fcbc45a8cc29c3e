"""Ops of the positions alone, run once a step for all layers: RoPE's rotations, and the gains of queries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check
from fastdecode.ops.registry import register, takes, triton_kernels


@dataclass
class RopeCall:
    """`ops.attention`'s rotation (batch, tokens, 2, half) for the positions from `lengths` (batch,) on.

    frequencies: (batch, half), since some kinds of RoPE choose them by a row's length. An angle is rounded to fp32
    before its cosine and sine are taken, as in transformers. shifts: (batch,), added to the positions.
    """

    lengths: Tensor
    frequencies: Tensor
    tokens: int
    scale: float
    backend: str
    shifts: Tensor | None = None


def _fake(frequencies: Tensor, tokens: int) -> Tensor:
    return frequencies.new_empty((frequencies.shape[0], tokens, 2, frequencies.shape[1]), dtype=torch.float32)


@register(fake=_fake)
@takes(RopeCall)
def rope(call: RopeCall) -> Tensor:
    check = Check("rope", call.lengths, call.backend)
    check.tensor("lengths", call.lengths, ("batch",), INT32)
    check.tensor("frequencies", call.frequencies, (len(call.lengths), "half"))
    check.tensor("shifts", call.shifts, call.lengths.shape, INT32)
    check.that(call.tokens > 0, f"the number of tokens must be positive, got {call.tokens}")
    if call.backend == "native":
        result = native.empty((len(call.lengths), call.tokens, 2, call.frequencies.shape[1]))
        return native.call("rope", result, [call.lengths, call.frequencies, call.shifts], scalars=[call.scale])
    if call.backend == "triton":
        return triton_kernels("rope").rope(call)
    starts = call.lengths if call.shifts is None else call.lengths + call.shifts
    positions = starts[:, None] + torch.arange(call.tokens, device=starts.device)
    angles = positions[:, :, None].float() * call.frequencies[:, None]
    return torch.stack([angles.cos(), angles.sin()], dim=2) * call.scale


@register(fake=lambda lengths, tokens: lengths.new_empty((lengths.shape[0], tokens, 1), dtype=torch.float32))
def query_gains(lengths: Tensor, tokens: int, beta: float, period: int, backend: str) -> Tensor:
    """1 + beta·log(1 + ⌊position / period⌋), as (batch, tokens, 1), for the positions from `lengths` (batch,) on."""
    check = Check("query_gains", lengths, backend)
    check.tensor("lengths", lengths, ("batch",), INT32)
    check.that(tokens > 0 and period > 0, f"tokens and period must be positive, got {tokens} and {period}")
    if backend == "native":
        return native.call("query_gains", native.empty((len(lengths), tokens, 1)), [lengths], scalars=[beta, period])
    if backend == "triton":
        return triton_kernels("rope").query_gains(lengths=lengths, tokens=tokens, beta=beta, period=period)
    positions = lengths.clamp(min=0)[:, None] + torch.arange(tokens, device=lengths.device)
    return 1 + beta * (positions // period).float().log1p()[:, :, None]
