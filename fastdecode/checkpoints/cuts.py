"""`Cut`, the part of a tensor that one rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    """Some spans along one dimension, joined in their order."""

    dim: int
    spans: tuple[range, ...]
    grain: int = 0  # a packed weight's groups of columns are made to divide this, if it is not 0

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        return (*whole[: self.dim], sum(map(len, self.spans)), *whole[self.dim + 1 :])

    def of(self, whole: Tensor) -> Tensor:
        """A copy, which reads nothing else of `whole`."""
        return torch.cat([whole.narrow(self.dim, span.start, len(span)) for span in self.spans], self.dim)

    def within(self, start: int, size: int) -> "Cut":
        """Its part in a tensor that lies at `start`, among several that are joined along its dimension."""
        spans = (range(max(0, span.start - start), min(size, span.stop - start)) for span in self.spans)
        return self._replace(spans=tuple(filter(None, spans)) or (range(0),))
