"""Where drafts come from, and how long they should be.

Lengths follow from the text alone and never from a clock, so that a seeded call repeats.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from fastdecode.engine.row import Row

WIDTHS = (2, 4, 8, 16)  # of the verifying steps: each is captured once
# What a verifying step costs, in plain steps: once, and for each further token of each row. They err on the high side.
_COSTS = {"cpu": (0.1, 0.25), "cuda": (0.25, 0.02)}
_WIDEST = {"cpu": 8, "cuda": 16}


class Drafter(Protocol):
    def propose(self, rows: Sequence[Row]) -> list[list[int]]:
        """For each row, a guess at its next tokens, shorter than its budget."""


@dataclass
class Rate:
    """A share of hits, in which the latest attempts count most."""

    hits: float
    attempts: float

    def note(self, hit: bool) -> None:
        self.hits, self.attempts = 0.92 * self.hits + hit, 0.92 * self.attempts + 1

    @property
    def value(self) -> float:
        return self.hits / self.attempts


def width_for(tokens: int) -> int:
    return next(width for width in WIDTHS if width >= tokens)


def best_length(chances: Sequence[Sequence[float]], device: str, drafting: float = 0.0) -> int:
    """The draft length that promises the most tokens for its cost, which may be 0.

    chances: for each running row, each draft token's chance if those before it held. `drafting` is a token's own cost.
    """
    once, each = _COSTS.get(device, _COSTS["cpu"])
    longest = min(max(map(len, chances), default=0), _WIDEST.get(device, _WIDEST["cpu"]) - 1)
    best, best_gain, expected, survivals = 0, 1.0, 1.0, [1.0] * len(chances)
    per_token = min(1.0, each * len(chances))  # a large batch is bound by arithmetic already
    for length in range(1, longest + 1):
        survivals = [
            s * row[length - 1] if length <= len(row) else 0.0 for s, row in zip(survivals, chances, strict=True)
        ]
        expected += sum(survivals) / len(chances)
        gain = expected / (1 + once + per_token * (width_for(length + 1) - 1) + drafting * length)
        if gain > best_gain:
            best, best_gain = length, gain
    return best
