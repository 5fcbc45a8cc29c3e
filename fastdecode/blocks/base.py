"""The base classes of blocks, and `Pass`, the context in which they run."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.cache.layout import Spec

State = dict[str, Tensor]


@dataclass(frozen=True)
class Pass:
    """One pass of T tokens a row through the model."""

    backend: str
    dtype: torch.dtype  # of the activations inside a block. The residual stream between blocks is always fp32.
    model_dtype: torch.dtype  # of the inputs that stock code would pass to a module
    lengths: Tensor | None = None  # (batch,) tokens that came before
    counts: Tensor | None = None  # (batch,) real tokens, which come first in their row
    rotations: tuple[Tensor, ...] = ()
    key_bias: Tensor | None = None
    embedded: Tensor | None = None  # the first layer's input
    # If this is a list, the pass verifies drafts: it changes no state, and each mixer appends its inputs for `commit`.
    pending: list[Tensor] | None = None
    slots: Tensor | None = None  # (batch,) indices into recurrent state and windowed caches. -1 skips a row.
    pages: Tensor | None = None  # (batch, any) the page table of the layers without a window
    frequencies: Tensor | None = None  # (batch, half) RoPE's, from which the decoder computes `rotations`

    @property
    def coarse(self) -> bool:
        """Whether kernels may round activations to about 8 bits, as a half-precision model does anyway."""
        return self.model_dtype != torch.float32

    @property
    def commits(self) -> bool:
        return self.pending is None


class Block:
    def mixers(self) -> tuple["Mixer", ...]:
        """The parts of this block that keep state, in the order in which they run."""
        return ()

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        """Return residual + f(x), both (batch, T, width), and update `state` in place.

        It may only call ops and take views, since a tape records nothing else.
        """
        raise NotImplementedError


class Mixer(Block):
    """A block that keeps state between tokens. All that touches the state is in `mix`, after the first projection."""

    def mixers(self) -> tuple["Mixer", ...]:
        return (self,)

    def states(self) -> dict[str, Spec]:
        raise NotImplementedError

    def mix(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        raise NotImplementedError

    def mix_and_keep_inputs(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        if context.pending is not None:
            context.pending.append(projected)
        return self.mix(projected, state, context)

    def commit(self, projected: Tensor, state: State, context: Pass) -> None:
        """Feed the first `context.counts` tokens that a verifying pass has run."""
        self.mix(projected, state, context)
