"""Maps transformers' view of a batch, as padded columns, onto the state, which holds real tokens only."""

from dataclasses import dataclass

import torch
from torch import Tensor

UNKNOWN = -1  # the id of a column that came as an embedding, or from a stock cache


@dataclass(frozen=True)
class Ledger:
    """Three (batch, columns) tensors on the CPU."""

    ids: Tensor
    fed: Tensor  # the token is in the state
    # The token came after its row had finished, as its EOS does, and so changed no state. The next turn takes it in,
    # unless that turn's mask hides it.
    skipped: Tensor

    @staticmethod
    def of(ids: Tensor | None, fed: Tensor, skipped: Tensor | None = None) -> "Ledger":
        known = (
            torch.full_like(fed, UNKNOWN, dtype=torch.int64) if ids is None else ids.to("cpu", torch.int64, copy=True)
        )
        return Ledger(known, fed, torch.zeros_like(fed) if skipped is None else skipped)

    @staticmethod
    def empty(batch: int) -> "Ledger":
        return Ledger.of(None, torch.zeros(batch, 0, dtype=torch.bool, device="cpu"))

    @property
    def columns(self) -> int:
        return self.fed.shape[1]

    def __add__(self, later: "Ledger") -> "Ledger":
        pairs = ((self.ids, later.ids), (self.fed, later.fed), (self.skipped, later.skipped))
        return Ledger(*(torch.cat(pair, dim=1) for pair in pairs))

    def rows(self, rows: Tensor) -> "Ledger":
        return Ledger(self.ids[rows], self.fed[rows], self.skipped[rows])

    def settled(self, revived: Tensor) -> "Ledger":
        """After the skipped tokens in `revived` have been taken in, and the others dropped."""
        return Ledger(self.ids, self.fed | revived, torch.zeros_like(self.skipped))
