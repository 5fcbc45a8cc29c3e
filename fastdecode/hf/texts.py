"""What a `Cache` holds: a store, a row for each text, and the ledger that maps columns to the rows' tokens."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS
from fastdecode.cache.layout import Layout
from fastdecode.cache.pool import Pool
from fastdecode.cache.store import Store
from fastdecode.engine.row import UNKNOWN, Row
from fastdecode.engine.runner import Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.hf.ledger import Ledger, Turn
from fastdecode.hf.recording import Recording


class Texts:
    """Row i is in slot i. The pool and the model are held weakly, so a cache keeps no weights or graphs alive."""

    _store: Store | None = None  # until the first tokens come

    def __init__(self, layout: Layout, batch: int) -> None:
        self.layout = layout
        self.rows = [Row(slot) for slot in range(batch)]
        self.ledger = Ledger.empty(batch)
        self.model: Callable[[], Any] | None = None
        self.pool: Callable[[], Pool | None] = lambda: None
        self.rope_limit: int | None = None  # a longer text was fed with LongRoPE's other frequencies

    def __del__(self) -> None:
        if self._store and (pool := self.pool()):
            pool.give_back(self._store)

    def attach(self, model: Any, runner: Runner) -> None:
        self.model, self.pool = weakref.ref(model), weakref.ref(runner.pool)
        self.rope_limit = getattr(runner.decoder.positions, "limit", None) if runner.decoder.positions_switch else None

    @property
    def store(self) -> Store:
        return self._store or self.reserve(1)

    @property
    def lengths(self) -> list[int]:
        return [row.fed for row in self.rows]

    def reserve(self, needed: int, more: int = 0) -> Store:
        """Have room for `needed` tokens a row. If that takes new memory, make it fit `more` as well."""
        if self._store is None:
            pool = self.pool()
            pool = pool if pool and pool.layout == self.layout else Pool(self.layout)
            self._store = pool.take(len(self.rows), needed, more)
        self._store.reserve(needed, more)
        return self._store

    def check_whole(self) -> None:
        if self._store and self._store.updating:
            raise ValueError("fastdecode: this cache was copied or interrupted in the middle of a step")

    def follow(self, ledger: Ledger) -> None:
        """The store now holds the fed tokens of `ledger`."""
        for row, tokens in zip(self.rows, ledger.tokens(ledger.fed), strict=True):
            row.tokens, row.fed = tokens, len(tokens)
            row.drop_unfed()
        self._shift(ledger)
        self.ledger = ledger

    def _shift(self, ledger: Ledger) -> None:
        for row in self.rows:
            row.shift = 0 if ledger.shifts is None else int(ledger.shifts[row.slot])

    def fork(self, rows: Sequence[int] | None = None) -> "Texts":
        """An independent copy of all rows, or of these."""
        rows = range(len(self.rows)) if rows is None else rows
        twin, longest = Texts(self.layout, len(rows)), max(self.lengths)
        twin.model, twin.pool, twin.rope_limit = self.model, self.pool, self.rope_limit
        twin.reserve(max(1, longest), self.store.capacity - longest).copy(self.store, rows, range(len(rows)), longest)
        # In a hook, the state may be ahead of the ledger.
        twin.store.updating = self.store.updating or self.lengths != self.ledger.fed.sum(1).tolist()
        twin.follow(self.ledger.rows(rows))
        return twin

    def reorder(self, rows: Sequence[int]) -> None:
        if moved := [slot for slot, source in enumerate(rows) if source != slot]:
            self.store.copy(self.store, [rows[slot] for slot in moved], moved, max(self.lengths))
            self.follow(self.ledger.rows(rows))

    def crop(self, columns: int) -> None:
        """A row that is cut back to LongRoPE's original length is fed again by the next call."""
        if not self.layout.can_forget(max(self.lengths)):
            raise ValueError("fastdecode: this cache can't be cropped, since SSM state and a full window have no past")
        kept, limit = self.ledger.first(columns), self.rope_limit or 0
        again = kept.fed & ((self.ledger.fed.sum(1) > limit) & (kept.fed.sum(1) <= limit))[:, None]
        if (kept.ids[again] == UNKNOWN).any():
            raise ValueError("fastdecode: this cache can't be cropped to LongRoPE's original length without its ids")
        self.follow(Ledger(kept.ids, kept.fed & ~again, kept.skipped | again, kept.shifts))

    def checkpoint(self, more: int | None, rows: Sequence[Row] = ()) -> Callable[[], None]:
        """A function that undoes up to `more` further tokens, or with None any change. With `rows`, only theirs."""
        ledger, lengths = self.ledger, {row.slot: row.fed for row in rows or self.rows}
        rereads = self.rope_limit is not None and max(self.lengths) + (more or 0) > self.rope_limit
        restore_state = self.store.checkpoint(lengths, None if rereads else more)

        def restore() -> None:
            restore_state()
            self.follow(ledger)

        return restore_state if rows else restore

    def begin(self, turn: Turn) -> Ledger:
        """Give the rows the turn's tokens. Returns what the ledger will be once they are fed."""
        past, new = self.ledger, turn.new
        resumed = past.tokens(turn.resumed) if turn.resumed.any() else [[]] * len(self.rows)
        for row, earlier, tokens in zip(self.rows, resumed, new.tokens(new.fed), strict=True):
            row.tokens += earlier + tokens
            row.start, row.columns = len(row.tokens), (new.ids[row.slot], new.fed[row.slot])
            if turn.embeddings is not None:
                row.embeddings = turn.embeddings[row.slot].detach()[new.fed[row.slot]]
        self.reserve(max(1, *(len(row.tokens) for row in self.rows)))
        self._shift(ledger := past.settled(turn.resumed) + new)
        return ledger

    def feed(self, runner: Runner, turn: Turn, columns: int = 1, recording: Recording | None = None) -> Tensor:
        """Feed a turn, and return the logits (batch, columns, vocabulary) of its last columns.

        A padding column gets the logits of the real token before it, if the turn has one.
        """
        try:
            first, ledger = not self.ledger.columns, self.begin(turn)
            for row, counts in zip(self.rows, ledger.fed.cumsum(1), strict=True) if columns > 1 else ():
                row.wanted = counts[-columns:] - 1
            records = recording.records if recording else NO_RECORDS
            scheduler = Scheduler(runner, self.store, self.rows, shares=first, records=records)
            logits = scheduler.feed()
            if recording:
                recording.take(scheduler, turn.new.fed)
            self.ledger = ledger
        finally:
            for row in self.rows:
                row.drop_unfed()
        return logits.clone() if columns == 1 else logits

    def feed_skipped(self, runner: Runner, skipped: Tensor) -> None:
        self.feed(runner, Turn(Ledger.empty(len(self.rows)), resumed=skipped))

    def views(self) -> list[Tensor]:
        """Of every layer's state, for the user to keep."""
        self.store.shown = True
        self.store.wipe_unfilled(self.lengths)
        with torch.inference_mode(False):
            return self.store.filled(slice(len(self.rows)), max(self.lengths))
