"""The feed-forward block, gated or not: two launches."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.projection import Norm, Projection, project
from fastdecode.cache.layout import Spec


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    up: Projection
    down: Projection
    activation: str
    gate: Projection | None = None

    def states(self) -> dict[str, Spec]:
        return {}

    def __call__(self, x: Tensor, residual: Tensor, state: dict[str, Tensor], now: Pass) -> Tensor:
        inputs = [self.up] if self.gate is None else [self.gate, self.up]
        inner = project(x, inputs, now, norm=self.norm, activation=self.activation, gated=self.gate is not None)
        return project(inner, [self.down], now, residual=residual)
