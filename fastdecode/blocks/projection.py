"""Projections, with the norm before them and what follows them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.native.tape import in_python
from fastdecode.ops.linear import finish, linear
from fastdecode.ops.norm import norm as norm_op


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    bias: Tensor | None = None
    groups: int = 1
    center: bool = False


@dataclass(frozen=True)
class Plain:
    """A weight that our kernels read where it lies."""

    weight: Tensor
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True)
class Foreign:
    """A module that has to be called, such as a LoRA or quantised layer. Its `.weight` is not what it computes."""

    module: torch.nn.Module
    outputs: int
    dtype: torch.dtype  # what the model would hand it


Projection = Plain | Foreign


def _fusable(projections: Sequence[Projection]) -> list[Plain] | None:
    plain = [part for part in projections if isinstance(part, Plain)]
    if len(plain) < len(projections):
        return None
    alike = all(
        part.weight.dtype == plain[0].weight.dtype and (part.bias is None) == (plain[0].bias is None) for part in plain
    )
    return plain if alike else None


def project(
    x: Tensor,
    projections: Sequence[Projection],
    now: Pass,
    *,
    norm: Norm | None = None,
    activation: str = "none",
    gated: bool = False,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`ops.linear`, in one launch where the projections are plain weights."""
    result = dtype or (now.dtype if residual is None else residual.dtype)
    before = (norm.weight, norm.bias, norm.eps, norm.groups, norm.center) if norm else (None, None, 0.0, 1, False)
    if plain := _fusable(projections):
        weights = [part.weight for part in plain]
        biases = [part.bias for part in plain if part.bias is not None]
        return linear(x, weights, biases, *before, activation, gated, residual, result, now.backend)

    def one_by_one(x: Tensor) -> Tensor:
        parts = [
            part.module(x.to(part.dtype)).to(result)
            if isinstance(part, Foreign)
            else project(x, [part], now, dtype=result)
            for part in projections
        ]
        return finish(parts, activation, gated, residual).to(result).contiguous()

    if norm:
        x = norm_op(x, None, norm.weight, norm.bias, norm.eps, norm.groups, norm.center, now.backend)
    outputs = projections[0].outputs if gated else sum([part.outputs for part in projections])
    return in_python(one_by_one, [x], (*x.shape[:2], outputs))
