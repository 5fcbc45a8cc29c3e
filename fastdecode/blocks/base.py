"""What every block is given, and what it offers."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fastdecode.cache.layout import Spec


@dataclass(frozen=True)
class Pass:
    """One pass of T tokens a row through the model."""

    backend: str
    dtype: torch.dtype  # of the activations inside a block. The residual stream between blocks is always fp32.
    lengths: Tensor | None = None  # (batch,) tokens that came before
    counts: Tensor | None = None  # (batch,) real tokens, which come first in their row
    rotation: Tensor | None = None
    key_bias: Tensor | None = None


class Block(Protocol):
    def states(self) -> dict[str, Spec]:
        """What the block keeps between tokens, by name."""

    def __call__(self, x: Tensor, residual: Tensor, state: dict[str, Tensor], now: Pass) -> Tensor:
        """Return residual + f(x), both (batch, T, width), and update `state` in place. Only ops and views may run."""
