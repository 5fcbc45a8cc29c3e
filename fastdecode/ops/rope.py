"""RoPE's cosines and sines, computed once a step for all layers."""

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check
from fastdecode.ops.registry import register, triton_kernels


def reference(lengths: Tensor, frequencies: Tensor, tokens: int, scale: float) -> Tensor:
    positions = lengths[:, None] + torch.arange(tokens, device=lengths.device)
    angles = positions[:, :, None].float() * frequencies[:, None]
    return torch.stack([angles.cos(), angles.sin()], dim=2) * scale


def _fake(lengths: Tensor, frequencies: Tensor, tokens: int, scale: float, backend: str) -> Tensor:
    return frequencies.new_empty((lengths.shape[0], tokens, 2, frequencies.shape[1]), dtype=torch.float32)


@register(fake=_fake)
def rope(lengths: Tensor, frequencies: Tensor, tokens: int, scale: float, backend: str) -> Tensor:
    """`ops.attention`'s rotation (batch, tokens, 2, half) for the positions from `lengths` (batch,) on.

    frequencies: (batch, half), since some kinds of RoPE choose them by a row's length. An angle is rounded to fp32
    before its cosine and sine are taken, as in transformers.
    """
    check = Check("rope", lengths, backend)
    check.tensor("lengths", lengths, ("batch",), INT32)
    check.tensor("frequencies", frequencies, (len(lengths), "half"))
    check.that(tokens > 0, f"the number of tokens must be positive, got {tokens}")
    if backend == "native":
        result = native.empty((len(lengths), tokens, 2, frequencies.shape[1]))
        return native.call("rope", result, [lengths, frequencies], scalars=[scale])
    run = triton_kernels("rope").rope if backend == "triton" else reference
    return run(lengths=lengths, frequencies=frequencies, tokens=tokens, scale=scale)
