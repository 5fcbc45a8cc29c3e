"""Blocks and norms with a tap at their boundary. Whatever lies inside the boundary stays fused."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.base import Block, Mixer, Pass, State
from fastdecode.blocks.moe import Moe
from fastdecode.blocks.projection import NO_NORM, NoNorm, Norm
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
        return added(scale(shared[self.tap.name], self.factor, 0.0, context.backend), residual, context)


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
        return self.last_norm(y, context, residual=residual) if self.last_norm else added(y, residual, context)


@dataclass(frozen=True)
class Both(Block):
    """Two blocks that read the same input."""

    first: Block
    second: Block

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        return self.second(x, self.first(x, residual, state, context), state, context)


def added(y: Tensor, residual: Tensor | None, context: Pass) -> Tensor:
    return y if residual is None else add(cast(residual, torch.float32, context.backend), y, context.backend)


def without_norm(block: Any) -> Block:
    if isinstance(block, Moe) and block.shared is not None:
        block = replace(block, shared=without_norm(block.shared))
    return replace(block, norm=NoNorm())


def outside_the_op(block: Attention, kind: type) -> Attention:
    """Move a norm of queries or keys that is of this kind out of the attention op, which would otherwise fuse it."""

    def by_head(norm: Norm, heads: int) -> Norm:
        if isinstance(norm, HookedNorm):
            return replace(norm, inner=by_head(norm.inner, heads))
        return replace(norm, groups=heads)

    q_norm, k_norm, v_norm = block.outer_norms
    if isinstance(block.q_norm, kind):
        block, q_norm = replace(block, q_norm=NO_NORM), by_head(block.q_norm, block.heads)
    if isinstance(block.k_norm, kind):
        block, k_norm = replace(block, k_norm=NO_NORM), by_head(block.k_norm, block.kv_heads)
    return replace(block, outer_norms=(q_norm, k_norm, v_norm))
