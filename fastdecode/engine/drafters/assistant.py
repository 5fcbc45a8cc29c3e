"""Drafts from a smaller model, which takes its own greedy steps and is then put back."""

import weakref
from collections.abc import Sequence
from dataclasses import replace

from fastdecode.engine.drafters import Drafter
from fastdecode.engine.drafters.pace import Pace
from fastdecode.engine.row import UNKNOWN, Row
from fastdecode.engine.runner import WIDTHS, Runner
from fastdecode.engine.scheduler import Scheduler

_MOST_COST = 0.3  # whoever passes an assistant as large as the model still wants it used


class Assistant(Drafter):
    """Drafts with a row of its own for each of the main model's."""

    def __init__(self, runner: Runner, main: Runner, rows: Sequence[Row], limit: int) -> None:
        budget = max(row.budget for row in rows)
        share = min(_MOST_COST, runner.traffic.nbytes(1) / main.traffic.nbytes(1))
        super().__init__(Pace(main, share, budget), limit)
        self._runner = runner
        self._vocabulary = min(runner.decoder.embedding.outputs, main.decoder.embedding.outputs)
        self._store = runner.pool.take(len(rows), max(len(row.tokens) for row in rows) + WIDTHS[-1], budget)
        weakref.finalize(self, runner.pool.give_back, self._store).atexit = False
        self._own = {row: Row(slot) for slot, row in enumerate(rows)}
        self._seen = dict.fromkeys(rows, 0)  # how many of its tokens our row has

    def _catch_up(self, row: Row) -> Row:
        """Copy the tokens that the row has gained."""
        gained, self._seen[row] = row.tokens[self._seen[row] :], len(row.tokens)
        own = self._own[row]
        tokens = own.tokens[: own.start] + [token for token in gained if token != UNKNOWN]
        self._own[row] = Row(own.slot, tokens, fed=min(own.fed, own.start))
        return self._own[row]

    def guess(self, rows: Sequence[Row], lengths: Sequence[int]) -> list[list[int]]:
        own = [self._catch_up(row) for row in rows]
        if not all(row.unfed for row in own):
            return [[] for _ in rows]
        own = [replace(row, budget=max(lengths)) for row in own]
        self._own.update(zip(rows, own, strict=True))
        self._draft(own, max(lengths))
        drafts = (row.tokens[row.start :][:length] for row, length in zip(own, lengths, strict=True))
        return [[min(token, self._vocabulary - 1) for token in draft] for draft in drafts]

    def _draft(self, rows: list[Row], length: int) -> None:
        """Generate `length` tokens for each row, and leave only the tokens before those in the state."""
        exceeds_rope = self._runner.decoder.exceeds_rope(max(len(row.tokens) for row in rows) + length)
        scheduler = Scheduler(self._runner, self._store, rows, longest_step=1 if exceeds_rope else WIDTHS[-1])
        while rows[0].budget == length:
            scheduler.step()
        if scheduler.rows and not exceeds_rope:
            restore = self._store.checkpoint({row.slot: row.fed for row in rows}, more=length - 1)
            Scheduler(self._runner, self._store, rows, runs_ahead=True).finish()
            restore()
