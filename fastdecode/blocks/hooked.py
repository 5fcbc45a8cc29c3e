"""Blocks and norms with a tap at their boundary. Whatever lies inside the boundary stays fused."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.blocks.base import Block, Mixer, Pass, State
from fastdecode.blocks.projection import NoNorm, Norm
from fastdecode.blocks.tap import Tap
from fastdecode.ops.pointwise import add, cast, scale


@dataclass(frozen=True, kw_only=True)
class HookedNorm(NoNorm):
    """A norm with hooks. It shows no weight, so no projection fuses it. Its `factor` comes after the hooks."""

    inner: Norm
    tap: Tap

    def __call__(
        self, x: Tensor, context: Pass, *, gate: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        def compute(x: Tensor, gate: Tensor | None = None) -> Tensor:
            return self.inner(x, context, gate=gate)

        # Blocks that run side by side share a norm, which stock code calls once.
        shared = {} if context.normed is None else context.normed
        if self.tap.name not in shared:
            shared[self.tap.name] = self.tap.around([x] if gate is None else [x, gate], compute, context)
        return _added(scale(shared[self.tap.name], self.factor, 0.0, context.backend), residual, context)


@dataclass(frozen=True)
class Hooked(Block):
    """A hooked mixer or MLP. `inner` has neither of the norms, which lie outside the module."""

    norm: Norm
    inner: Block
    last_norm: Norm | None
    tap: Tap

    def mixers(self) -> tuple[Mixer, ...]:
        return self.inner.mixers()

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        y = self.tap.around([self.norm(x, context)], lambda x: self.inner(x, None, state, context), context)
        return self.last_norm(y, context, residual=residual) if self.last_norm else _added(y, residual, context)


@dataclass(frozen=True)
class Both(Block):
    """Two blocks that read the same input."""

    first: Block
    second: Block

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        return self.second(x, self.first(x, residual, state, context), state, context)


def _added(y: Tensor, residual: Tensor | None, context: Pass) -> Tensor:
    return y if residual is None else add(cast(residual, torch.float32, context.backend), y, context.backend)
