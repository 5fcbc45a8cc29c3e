"""Where drafts come from, and how long they should be.

Lengths follow from the text alone and never from a clock, so that a seeded call repeats.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

WIDTHS = (2, 4, 8, 16)  # of the verifying steps: each is captured once
# What a verifying step costs, in plain steps: once, and for each further token of each row. They err on the high side.
_COSTS = {"cpu": (0.1, 0.25), "cuda": (0.25, 0.02)}
_WIDEST = {"cpu": 8, "cuda": 16}
_LONGEST_MATCH = 4


class Drafter(Protocol):
    def extend(self, row: int, tokens: Sequence[int]) -> None:
        """These tokens came next in this row."""

    def propose(self, rooms: Sequence[int]) -> list[list[int]]:
        """For each row, a guess at its next tokens: rooms[row] at most, which is negative if the row has ended."""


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


class _Index:
    """One row's text, and the place where what ends it now last occurred."""

    def __init__(self, text: Sequence[int]) -> None:
        self.text: list[int] = []
        self.place = self.matched = 0  # text[place] followed the last `matched` tokens
        self._followers: dict[tuple[int, ...], int] = {}
        for token in text:
            self.add(token)

    def add(self, token: int) -> None:
        text = self.text
        on_track = self.matched == _LONGEST_MATCH and text[self.place] == token
        text.append(token)
        self.place, self.matched = (self.place + 1, self.matched) if on_track else (0, 0)
        for size in range(1, min(_LONGEST_MATCH, len(text)) + 1):
            ending = tuple(text[-size:])
            if not on_track and ending in self._followers:
                self.place, self.matched = self._followers[ending], size
            self._followers[ending] = len(text)

    def guess(self, count: int) -> list[int]:
        """A match that runs into the end of the text is a loop, and goes round again."""
        source = self.text[self.place : self.place + count]
        return [source[index % len(source)] for index in range(count)] if self.matched else []


class Lookup:
    """Drafts by copying what followed the same tokens earlier in the text.

    Each guess is scored against the token that came, whether or not it was sent to be verified.
    """

    def __init__(self, texts: Sequence[Sequence[int]], limit: int, device: str) -> None:
        self._rows, self._limit, self._device = [_Index(text) for text in texts], limit, device
        self._rates = [Rate(2 * prior, 2) for prior in (0, 0.1, 0.25, 0.45, 0.75)]  # by the length of the match

    def extend(self, row: int, tokens: Sequence[int]) -> None:
        index = self._rows[row]
        for token in tokens:
            if index.matched:
                self._rates[index.matched].note(index.text[index.place] == token)
            index.add(token)

    def propose(self, rooms: Sequence[int]) -> list[list[int]]:
        rates = [rate.value for rate in self._rates]
        chances = [
            [rates[min(index.matched + ahead, _LONGEST_MATCH)] for ahead in range(min(room, self._limit, WIDTHS[-1]))]
            if index.matched
            else []
            for index, room in zip(self._rows, rooms, strict=True)
            if room >= 0
        ]
        length = best_length(chances, self._device)
        return [index.guess(min(length, room)) for index, room in zip(self._rows, rooms, strict=True)]
