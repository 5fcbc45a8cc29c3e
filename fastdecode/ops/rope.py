"""RoPE's cosines and sines, computed once a step for all layers."""

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import INT32, Check
from fastdecode.ops.registry import runs_natively


def rope(lengths: Tensor, frequencies: Tensor, tokens: int, scale: float, backend: str) -> Tensor:
    """`ops.attention`'s rotation (batch, tokens, 2, half) for the positions from `lengths` (batch,) on.

    frequencies: (batch, half), since some kinds of RoPE choose them by a row's length.
    """
    if not runs_natively(backend):
        positions = lengths[:, None] + torch.arange(tokens, device=lengths.device)
        angles = positions[:, :, None].float() * frequencies[:, None]
        return torch.stack([angles.cos(), angles.sin()], dim=2) * scale
    check = Check("rope", lengths, backend)
    check.tensor("lengths", lengths, ("batch",), INT32)
    check.tensor("frequencies", frequencies, (len(lengths), "half"))
    return native.call(
        "rope", native.empty((len(lengths), tokens, 2, frequencies.shape[1])), [lengths, frequencies], [scale]
    )
