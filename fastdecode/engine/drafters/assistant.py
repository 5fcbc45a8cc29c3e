"""Drafts from a smaller model, which takes its own greedy steps and is then put back."""

import weakref
from collections.abc import Sequence
from dataclasses import replace

from fastdecode.engine.drafters import WIDTHS, Rate, best_length
from fastdecode.engine.row import UNKNOWN, Row
from fastdecode.engine.runner import Runner
from fastdecode.engine.scheduler import Scheduler

_OVERHEAD = 0.02  # of a draft token, in plain steps of the main model, beyond its share of the bytes
_MOST_COST = 0.3  # whoever passes an assistant as large as the model still wants it used


def _nbytes(runner: Runner) -> int:
    return sum(weight.nbytes for weight in runner.decoder.weights())


class Assistant:
    """Drafts with a row of its own for each of the main model's."""

    def __init__(self, runner: Runner, main: Runner, rows: Sequence[Row], limit: int) -> None:
        self._runner, self._limit, self._device = runner, min(limit, WIDTHS[-1] - 1), main.layout.device.type
        self._vocabulary = min(runner.decoder.embedding.outputs, main.decoder.embedding.outputs)
        self._cost = min(_MOST_COST, _OVERHEAD + _nbytes(runner) / max(1, _nbytes(main)))
        longest = max(len(row.tokens) for row in rows) + WIDTHS[-1]
        self._store = runner.pool.take(len(rows), longest, max(row.budget for row in rows))
        weakref.finalize(self, runner.pool.give_back, self._store).atexit = False
        self._own = {row: Row(slot) for slot, row in enumerate(rows)}
        self._seen = dict.fromkeys(rows, 0)  # how many of its tokens our row has
        self._guesses: dict[Row, list[int]] = {}
        self._rate, self._idle, self._patience = Rate(3, 4), 0, 8

    def _catch_up(self, row: Row) -> Row:
        """Copy the tokens that the row has gained, and score the last guess against them."""
        gained, self._seen[row] = row.tokens[self._seen[row] :], len(row.tokens)
        for token in gained:
            if guess := self._guesses.get(row):
                self._rate.note(guess[0] == token)
                self._guesses[row] = guess[1:] if guess[0] == token else []
        own = self._own[row]
        tokens = own.tokens[: own.start] + [token for token in gained if token != UNKNOWN]
        self._own[row] = Row(own.slot, tokens, fed=min(own.fed, own.start))
        return self._own[row]

    def propose(self, rows: Sequence[Row]) -> list[list[int]]:
        own = [self._catch_up(row) for row in rows]
        chances = [[self._rate.value] * min(row.budget - 1, self._limit) for row in rows]
        length = best_length(chances, self._device, self._cost)
        self._idle = 0 if length else self._idle + 1
        if self._idle >= self._patience:  # only a draft shows whether drafts have got better
            length, self._idle, self._patience = 1, 0, 2 * self._patience
        if not length or not all(row.unfed for row in own):
            return [[] for _ in rows]
        own = [replace(row, budget=length) for row in own]
        self._own.update(zip(rows, own, strict=True))
        self._draft(own, length)
        for row, drafted in zip(rows, own, strict=True):
            tokens = drafted.tokens[drafted.start :][: row.budget - 1]
            self._guesses[row] = [min(token, self._vocabulary - 1) for token in tokens]
        return [self._guesses[row] for row in rows]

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
