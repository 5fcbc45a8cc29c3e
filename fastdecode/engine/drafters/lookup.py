"""Drafts that copy from the text itself."""

from collections.abc import Sequence

from fastdecode.engine.drafters import WIDTHS, Rate, best_length
from fastdecode.engine.row import Row

_LONGEST_MATCH = 4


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
        """The tokens that followed the match. If those run into the end of the text, they are repeated."""
        source = self.text[self.place : self.place + count]
        return [max(0, source[index % len(source)]) for index in range(count)] if self.matched else []


class Lookup:
    """Drafts by copying what followed the same tokens earlier in the text.

    Each guess is scored against the token that came, whether or not it was sent to be verified.
    """

    def __init__(self, limit: int, device: str) -> None:
        self._limit, self._device = min(limit, WIDTHS[-1]), device
        self._indices: dict[Row, _Index] = {}
        self._rates = [Rate(2 * prior, 2) for prior in (0, 0.1, 0.25, 0.45, 0.75)]  # by the length of the match

    def _catch_up(self, row: Row) -> _Index:
        if row not in self._indices:
            self._indices[row] = _Index(row.tokens[: row.start])
        index = self._indices[row]
        for token in row.tokens[len(index.text) :]:
            if index.matched:
                self._rates[index.matched].note(index.text[index.place] == token)
            index.add(token)
        return index

    def propose(self, rows: Sequence[Row]) -> list[list[int]]:
        rooms = {self._catch_up(row): min(row.budget - 1, self._limit) for row in rows}
        rates = [rate.value for rate in self._rates]
        chances = [
            [rates[min(index.matched + ahead, _LONGEST_MATCH)] for ahead in range(room if index.matched else 0)]
            for index, room in rooms.items()
        ]
        length = best_length(chances, self._device)
        return [index.guess(min(length, room)) for index, room in rooms.items()]
