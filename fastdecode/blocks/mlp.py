"""The feed-forward block, gated or not: two launches."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import Block, Pass, State
from fastdecode.blocks.projection import Norm, Projection, add_back, project


@dataclass(frozen=True)
class Mlp(Block):
    norm: Norm
    up: tuple[Projection, ...]  # if gated, their joined results are first the gate and then what it multiplies
    down: Projection
    activation: str
    gated: bool
    last_norm: Norm | None = None

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        inner = project(x, self.up, context, norm=self.norm, activation=self.activation, gated=self.gated)
        return add_back(inner, out=self.down, norm=self.last_norm, residual=residual, context=context)
