"""The layout in which hooks see a pass: stock's padded columns, where the blocks have each row's tokens first."""

from typing import Any

import torch
from torch import Tensor


class Frame:
    """A captured step keeps one frame, and `begin` points it at each pass."""

    def __init__(self) -> None:
        self.begin(fed=[], counts=[], columns=None)

    def begin(self, fed: list[int], counts: list[int], columns: tuple[Tensor, Tensor] | None) -> None:
        """Row i has fed[i] tokens and gains counts[i]. `columns` are the ids and the mask that the user gave for them.

        Where those aren't the tokens being fed, as when LongRoPE reads a text again, the rows are padded on the left.
        """
        self._fed, self._width = fed, max(counts, default=0)
        self.calls: dict[str, Any] = {}  # the arguments of each hooked module, as its pre-hooks left them
        self.stock_calls: dict[str, Any] | None = None  # the same as stock code prepares them, once a hook needs that
        self._counts, self._ids, self._real = counts, None, None
        if columns is not None and columns[1].sum(1).tolist() == counts:
            self._ids, self._real = columns
        elif min(counts, default=0) < self._width:
            self._real = _left_padded(counts)
        if self._real is not None and self._real.all():
            self._real = None

    def mask(self) -> Tensor:
        """The attention mask over the cached and the new columns."""
        new = _left_padded(self._counts) if self._real is None else self._real
        return torch.cat([_left_padded(self._fed), new], dim=1).long()

    def spread(self, x: Tensor) -> Tensor:
        """(batch, T, ...) as (batch, columns, ...). Padding gets zeros, or its own ids."""
        if self._real is None or x.shape[1] != self._width:
            return x
        wide = x.new_zeros(*self._real.shape, *x.shape[2:])
        if not x.is_floating_point() and self._ids is not None:
            wide.copy_(self._ids.clamp(min=0))
        wide[self._real] = x[_left_padded(self._counts).flip(1)]
        return wide

    def gather(self, wide: Tensor, tokens: int) -> Tensor:
        """Undo the `spread` of a tensor that had this many tokens a row."""
        if self._real is None or tokens != self._width:
            return wide
        x = wide.new_zeros(len(wide), tokens, *wide.shape[2:])
        x[_left_padded(self._counts).flip(1)] = wide[self._real]
        return x


def _left_padded(counts: list[int]) -> Tensor:
    return torch.arange(max(counts), 0, -1, device="cpu") <= torch.tensor(counts, device="cpu")[:, None]
