"""Blocks without state that read the same input, and whose summed results are normalised."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import Block, Pass, State
from fastdecode.blocks.projection import Norm


@dataclass(frozen=True)
class NormedSum(Block):
    parts: tuple[Block, ...]
    last_norm: Norm

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        total = self.parts[0](x, None, state, context)
        for part in self.parts[1:]:
            total = part(x, total, state, context)
        return self.last_norm(total, context, residual=residual)
