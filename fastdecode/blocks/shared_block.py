"""A transformer layer whose result is added to the next mixer's input, and not to the residual stream."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import Block, Mixer, Pass, State
from fastdecode.blocks.projection import Projection, project
from fastdecode.ops.pointwise import join


@dataclass(frozen=True)
class SharedBlock(Block):
    attention: Block  # its input is the residual stream concatenated with the token's embedding
    mlp: Block
    out: Projection
    mixer: Block

    def mixers(self) -> tuple[Mixer, ...]:
        return (*self.attention.mixers(), *self.mixer.mixers())

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        assert context.embedded is not None
        both = join([x[:, :, None], context.embedded[:, :, None]], backend=context.backend)
        y = self.mlp(self.attention(both, None, state, context), None, state, context)
        return self.mixer(project(y, [self.out], context, residual=x), residual, state, context)
