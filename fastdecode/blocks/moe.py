"""A mixture of experts. They are chosen on the device, and the host never reads the choice."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.blocks.base import Block, Pass, State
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

    def __call__(self, x: Tensor, context: Pass) -> tuple[Tensor, Tensor]:
        return route(
            logits=project(x, [self.logits], context, dtype=torch.float32),
            bias=self.bias,
            choices=self.choices,
            softmax=self.softmax,
            groups=self.groups,
            kept_groups=self.kept_groups,
            normalise=self.normalise,
            scale=self.scale,
            backend=context.backend,
        )


@dataclass(frozen=True)
class Moe(Block):
    norm: Norm
    router: Router
    up: Plain  # all experts' matrices, stacked along their rows
    down: Plain
    activation: str
    gated: bool
    shared: Block | None = None  # an expert that every token gets
    holds_shared: bool = True  # that expert lies inside the module of `source`, and not beside it
    shared_gate: Projection | None = None
    latent: tuple[Projection, Projection] | None = None  # into the narrower space of the experts, and out of it

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        normed = self.norm(x, context)
        if self.shared is not None and self.shared_gate is None:
            residual = self.shared(x, residual, state, context)
        if self.shared is not None and self.shared_gate is not None:
            logit = project(normed, [self.shared_gate], context)
            shared = self.shared(x, None, state, context)
            residual = gate(x=shared[:, :, None], by=logit[:, :, None], residual=residual, backend=context.backend)
        ids, shares = self.router(normed, context)
        if self.latent is None:
            inputs = cast(normed, dtype=context.dtype, backend=context.backend)
        else:
            inputs = project(normed, self.latent[:1], context)
        y = experts(
            x=inputs,
            ids=ids,
            shares=shares,
            up=self.up.weight,
            down=self.down.weight,
            count=self.router.logits.outputs,
            activation=self.activation,
            gated=self.gated,
            residual=residual if self.latent is None else None,
            coarse=context.coarse,
            backend=context.backend,
        )
        if self.latent is None:
            return y
        return project(
            cast(y, dtype=context.dtype, backend=context.backend), self.latent[1:], context, residual=residual
        )
