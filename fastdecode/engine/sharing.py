"""Reads no prefix twice: equal prompts are copied, and known beginnings come from the prefix cache."""

import numpy as np

from fastdecode.cache.store import Store
from fastdecode.engine.prefixes import MIN_TOKENS
from fastdecode.engine.row import Row
from fastdecode.engine.runner import Runner


class Sharing:
    """It serves the rows that start empty, from ids."""

    def __init__(self, runner: Runner, store: Store, enabled: bool) -> None:
        self._runner, self._store, self._enabled = runner, store, enabled
        self._epoch = runner.prefixes.drop_if_stale() if enabled else -1
        self._readers: dict[tuple[int, ...], Row] = {}  # of each prompt that is being read
        self._followers: dict[Row, list[Row]] = {}  # the rows that wait for a copy of a reader's state
        self._pauses: dict[Row, int] = {}  # the length at which a row's prefill must stop, for now

    def _may_snapshot(self, tokens: int) -> bool:
        """Past the limit of a RoPE that stretches, a token's state depends on the length of the whole text."""
        runner = self._runner
        usual = self._enabled and runner.prefixes.budget > 0 and self._store.layout == runner.layout
        return usual and not runner.decoder.stretches(tokens)

    def admit(self, row: Row) -> None:
        if not self._enabled or row.fed or not row.tokens or row.embeddings is not None or row.wanted is not None:
            return
        reader = self._readers.setdefault(tuple(row.tokens), row)
        if reader is not row:
            self._followers[reader].append(row)
            self._pauses[row] = 0
            if not reader.unfed:
                self._copy_to_followers(reader)
            return
        self._followers[row] = []
        if self._may_snapshot(len(row.tokens)):
            match = self._runner.prefixes.match(np.array(row.tokens))
            self._runner.prefixes.restore(match, self._store, row.slot)
            row.fed, row.hidden = match.usable, match.hidden
            self._runner.report.reused_tokens += match.usable
            if match.shared >= match.usable + MIN_TOKENS:  # where it parts from an earlier text, the next may too
                self._pauses[row] = match.shared

    def to_read(self, row: Row) -> int:
        return self._pauses.get(row, len(row.tokens)) - row.fed

    def note_read(self, row: Row) -> None:
        """A chunk of this row's prompt was fed."""
        if row in self._followers and not self.to_read(row):
            self._pauses.pop(row, None)
            self.snapshot(row)
            if not row.unfed:
                self._copy_to_followers(row)

    def _copy_to_followers(self, reader: Row) -> None:
        if rows := self._followers[reader]:
            self._store.copy(self._store, [reader.slot], [row.slot for row in rows], reader.fed)
        for row in rows:
            row.fed, row.hidden = reader.fed, reader.hidden
            del self._pauses[row]
        rows.clear()

    def snapshot(self, row: Row) -> None:
        """Keep the row's state in the prefix cache, if there is one."""
        if self._may_snapshot(row.fed):
            self._runner.prefixes.save(self._epoch, np.array(row.tokens[: row.fed]), self._store, row.slot, row.hidden)
