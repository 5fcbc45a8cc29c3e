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
        """Copy the spans out of `whole`, reading nothing else of it."""
        return torch.cat([whole.narrow(self.dim, span.start, len(span)) for span in self.spans], self.dim)

    def within(self, start: int, size: int) -> "Cut":
        """The cut for one of several joined tensors: the one that has `size` entries from `start` on."""
        spans = (range(max(0, span.start - start), min(size, span.stop - start)) for span in self.spans)
        return self._replace(spans=tuple(filter(None, spans)) or (range(0),))
