"""Reads no prefix twice. A row's beginning is copied from another row that reads it, or from a snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fastdecode.cache.store import Store
from fastdecode.engine.neighbours import Neighbours, Text
from fastdecode.engine.prefixes import MIN_TOKENS, Match, Prefixes
from fastdecode.engine.row import Row
from fastdecode.engine.runner import Runner

MIN_SHARED = 16  # tokens, for prompts that differ: stopping a prefill where they part costs a pass


@dataclass(eq=False)
class _Reading:
    """One row's way through its prompt."""

    row: Row
    text: Text
    source: "_Reading | None" = None  # it waits for a copy of this one's first `copied` tokens
    copied: int = 0
    followers: list["_Reading"] = field(default_factory=list)
    forks: list[int] = field(default_factory=list)  # the lengths at which it leaves snapshots

    @property
    def next_stop(self) -> int | None:
        stops = [*self.forks, *(follower.copied for follower in self.followers)]
        return min((stop for stop in stops if stop > self.row.fed), default=None)


class Sharing:
    """It serves the rows that start empty, from ids. Without `prefixes`, or with dropout, it shares nothing.

    held_back: how many of a prompt's last tokens are left to the step, and not prefilled.
    """

    def __init__(self, runner: Runner, store: Store, prefixes: Prefixes | None, held_back: int = 0) -> None:
        self._runner, self._store, self._prefixes, self._held_back = runner, store, prefixes, held_back
        if self.keeps_texts and not runner.decoder.drops:  # other snapshots don't last until a weight may be edited
            runner.prefixes.drop_if_bytes_differ()
        self._epoch = -1 if prefixes is None else prefixes.drop_if_stale()
        self._readings: dict[Row, _Reading] = {}
        self._sources: dict[Text, _Reading] = {}  # those that a new row can copy from
        self._texts = Neighbours()  # of the sources

    def is_current(self, prefixes: Prefixes | None) -> bool:
        """Whether these are its snapshots, and no weight has been edited since it began."""
        return prefixes is self._prefixes and (prefixes is None or prefixes.drop_if_stale() == self._epoch)

    def _snapshots(self, tokens: int) -> Prefixes | None:
        """Past the limit of a RoPE that stretches, a token's state depends on the length of the whole text."""
        usual = self._prefixes is not None and self._prefixes.budget > 0 and self._store.layout == self._runner.layout
        return self._prefixes if usual and not self._runner.decoder.stretches(tokens) else None

    def admit(self, row: Row, upcoming: Neighbours | None = None) -> None:
        """`upcoming` are prompts that may come later. The row leaves a snapshot where they part from it."""
        if self._prefixes is None or row.fed or not row.tokens or row.embeddings is not None or row.wanted is not None:
            return
        if self._runner.decoder.drops:
            return
        reading = self._readings[row] = _Reading(row, tuple(row.tokens))
        end, snapshots = len(row.tokens) - self._held_back, self._snapshots(len(row.tokens))
        match = Match() if snapshots is None else snapshots.match(np.array(row.tokens), longest=end)
        source, length = self._source_for(reading)
        if source and length > match.usable and (length == end or length >= match.usable + MIN_SHARED):
            reading.source, reading.copied = source, length
            source.followers.append(reading)
            if source.row.fed >= length:
                self._serve_followers(source)
        elif match.snapshot:
            self._store.write(row.slot, match.usable, match.snapshot.tensors)
            row.fed, row.hidden = match.usable, match.hidden
            self._runner.report.reused_tokens += match.usable
        known = max(row.fed, reading.copied)
        if snapshots is not None:
            reading.forks = upcoming.forks(reading.text[:end], known, MIN_SHARED) if upcoming else []
            if match.shared >= known + MIN_TOKENS:  # where it parts from an earlier text, the next may too
                reading.forks.append(min(match.shared, end))
        if reading.text not in self._sources:
            self._texts.add(reading.text)
        if reading.text not in self._sources or not source:
            self._sources[reading.text] = reading

    def _source_for(self, reading: _Reading) -> tuple[_Reading | None, int]:
        length, text = self._texts.closest(reading.text)
        source, stretches = self._sources.get(text), self._runner.decoder.stretches
        if source is None:
            return None, 0
        equal = source.row.tokens == reading.row.tokens and source.row.start == reading.row.start
        if not equal and (stretches(len(source.row.tokens)) or stretches(len(reading.text))):
            return None, 0
        length = min(length, len(reading.text) - (not equal), len(source.text) - self._held_back)
        while source.source and source.copied >= length:
            source = source.source
        passed = source.row.fed > length and not self._store.layout.can_forget(source.row.fed + 1)
        return (None, 0) if passed else (source, length)

    def to_read(self, row: Row) -> int:
        """How many tokens the row's prefill may feed before it has to stop."""
        reading, end = self._readings.get(row), len(row.tokens) - self._held_back
        if reading and reading.source:
            return 0
        return ((reading and reading.next_stop) or end) - row.fed

    def note_read(self, row: Row) -> None:
        """A chunk of this row's prompt was fed."""
        if reading := self._readings.get(row):
            if row.fed in reading.forks or (row.fed == len(reading.text) - self._held_back and self.keeps_texts):
                self.snapshot(row)
            self._serve_followers(reading)

    def _serve_followers(self, reading: _Reading) -> None:
        fed = reading.row.fed
        for length in {follower.copied for follower in reading.followers if follower.copied <= fed}:
            served = [follower for follower in reading.followers if follower.copied == length]
            reading.followers = [follower for follower in reading.followers if follower.copied != length]
            self._store.fork(reading.row.slot, [follower.row.slot for follower in served], length)
            for follower in served:
                follower.source, follower.row.fed = None, length
                follower.row.hidden = reading.row.hidden if length == len(follower.text) else None

    def leave(self, row: Row) -> Sequence[Row]:
        """The row's slot is about to be given up. Returns the rows that were waiting for it, and have now left too."""
        if (reading := self._readings.pop(row, None)) is None:
            return []
        if self._sources.get(reading.text) is reading:
            del self._sources[reading.text]
            self._texts.remove(reading.text)
        if reading.source:
            reading.source.followers.remove(reading)
        return [each for follower in list(reading.followers) for each in (follower.row, *self.leave(follower.row))]

    @property
    def keeps_texts(self) -> bool:
        """The user's own prefix cache keeps every prompt and answer, and not only where texts part."""
        return self._prefixes is self._runner.prefixes

    def snapshot(self, row: Row) -> None:
        if row in self._readings and (snapshots := self._snapshots(len(row.tokens))) is not None:
            snapshots.save(self._epoch, np.array(row.tokens[: row.fed]), self._store, row.slot, row.hidden)
