"""A mixture of experts. The choice is made, and stays, on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.blocks.base import Block, LayerState, Pass
from fastdecode.blocks.mlp import Mlp
from fastdecode.blocks.projection import Norm, Plain, Projection, project
from fastdecode.ops.experts import experts
from fastdecode.ops.pointwise import cast, gate
from fastdecode.ops.route import route


@dataclass(frozen=True)
class Router:
    """The arguments of `ops.route`."""

    logits: Projection
    choices: int
    softmax: bool
    normalise: bool
    scale: float = 1.0
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1

    def __call__(self, x: Tensor, now: Pass) -> tuple[Tensor, Tensor]:
        logits = project(x, [self.logits], now, dtype=torch.float32)
        form = (self.softmax, self.groups, self.kept_groups, self.normalise, self.scale)
        return route(logits, self.bias, self.choices, *form, now.backend)


@dataclass(frozen=True)
class Moe(Block):
    norm: Norm
    router: Router
    up: Plain  # all experts' matrices, one below another
    down: Plain
    activation: str
    gated: bool
    shared: Mlp | None = None  # an expert that every token gets
    shared_gate: Projection | None = None
    latent: tuple[Projection, Projection] | None = None  # into the narrower space of the experts, and out of it

    def __call__(self, x: Tensor, residual: Tensor | None, state: LayerState, now: Pass) -> Tensor:
        normed = self.norm(x, now)
        if self.shared is not None and self.shared_gate is None:
            residual = self.shared(x, residual, state, now)
        if self.shared is not None and self.shared_gate is not None:
            logit = project(normed, [self.shared_gate], now)
            residual = gate(self.shared(x, None, state, now)[:, :, None], logit[:, :, None], residual, now.backend)
        ids, shares = self.router(normed, now)
        y = experts(
            cast(normed, now.dtype, now.backend) if self.latent is None else project(normed, self.latent[:1], now),
            *(ids, shares, self.up.weight, self.down.weight, self.router.logits.outputs, self.activation, self.gated),
            residual if self.latent is None else None,
            *(now.backend, [*self.up.tables, *self.down.tables], self.up.packing, now.coarse),
        )
        if self.latent is None:
            return y
        return project(cast(y, now.dtype, now.backend), self.latent[1:], now, residual=residual)
