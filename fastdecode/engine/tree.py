"""Texts as a tree of spans, in which a beginning that several of them share is one span."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdecode.engine.neighbours import Text, shared_length
from fastdecode.engine.sharing import MIN_SHARED


class Span(NamedTuple):
    """The tokens from `start` to `end`, which all of these leaves have."""

    leaves: range
    start: int
    end: int


class Tree:
    """A leaf is a text that no other goes on from. Different `kinds` share nothing. Empty texts are left out."""

    def __init__(self, texts: Sequence[Text], kinds: Sequence[int]) -> None:
        order = sorted((at for at, text in enumerate(texts) if text), key=lambda at: (kinds[at], texts[at]))
        self._order = np.array(order, dtype=np.int64)
        self._bounds = [0]  # leaf i and the texts that it begins with lie between bounds i and i + 1 of the order
        self._lengths: list[int] = []
        shared = []  # by each leaf and the next
        for place, at in enumerate(order, start=1):
            alike = place < len(order) and kinds[at] == kinds[order[place]]
            common = shared_length(texts[at], texts[order[place]]) if alike else 0
            if common < len(texts[at]):
                self._bounds.append(place)
                self._lengths.append(len(texts[at]))
                shared.append(common)
        self._shared = np.array(shared)
        self.root = Span(range(len(self._lengths)), 0, 0)

    def texts(self, span: Span) -> np.ndarray:
        """The indices of the texts that the span serves. Some may end early, but the last has all of its tokens."""
        return self._order[self._bounds[span.leaves.start] : self._bounds[span.leaves.stop]]

    def after(self, span: Span) -> list[Span]:
        """The spans that go on from this one, those with most leaves first."""
        found, start = [], span.end
        groups = [span.leaves] if span.leaves else []
        while groups:
            leaves = groups.pop()
            if len(leaves) == 1:
                found.append(Span(leaves, start, self._lengths[leaves.start]))
                continue
            shared = self._shared[leaves.start : leaves.stop - 1]
            end = int(shared.min())
            cuts = (np.flatnonzero(shared == end) + leaves.start + 1).tolist()
            if (end - start) * len(cuts) >= MIN_SHARED:  # the tokens saved pay for a pass and the copies of state
                found.append(Span(leaves, start, end))
            else:
                groups += map(range, [leaves.start, *cuts], [*cuts, leaves.stop])
        return sorted((each for each in found if each.end > start), key=lambda each: -len(each.leaves))
