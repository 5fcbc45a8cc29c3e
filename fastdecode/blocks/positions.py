"""How attention tells positions apart: RoPE or ALiBi."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    base: Tensor  # (half,) frequencies
    scale: float
    # Dynamic RoPE and LongRoPE use other frequencies, stretched(length), for a text of more than `limit` tokens.
    limit: int | None = None
    stretched: Callable[[int], Tensor] | None = field(default=None, compare=False)
    switches_once: bool = False  # so recomputing the text at the limit keeps every later token exact

    def frequencies(self, lengths: Sequence[int]) -> Tensor:
        """(half,) or (batch, half), for rows that will have these lengths."""
        if self.limit is None or self.stretched is None or max(lengths) <= self.limit:
            return self.base
        own = {length: self.stretched(length) if length > self.limit else self.base for length in set(lengths)}
        return torch.stack([own[length].to(self.base.device, torch.float32) for length in lengths])


@dataclass(frozen=True)
class Alibi:
    heads: int
    table: Callable[[int, torch.device], Tensor] = field(compare=False)  # (heads, positions) biases of the scores
