"""The token loops that verify drafts.

A draft token is accepted only where it equals the token that the model picks for itself. So a draft changes how soon
the text comes, and never the text or its distribution.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from fastdecode.engine.drafts import Drafter, width_for
from fastdecode.engine.engine import Engine
from fastdecode.engine.loop import Rules, first_pick
from fastdecode.engine.prefill import set_positions
from fastdecode.engine.session import Session
from fastdecode.engine.step import plain_modes
from fastdecode.engine.verify import Verifier
from fastdecode.ops.pick import NO_TOKEN


def _make_room(engine: Engine, session: Session, tokens: int, more: int) -> None:
    if not session.state.holds(session.longest + tokens):
        set_positions(engine.decoder, session.reserve(session.longest + tokens, more), session.lengths)


def _one_step(engine: Engine, session: Session, rows: Sequence[Sequence[int]], sampled: bool) -> Tensor:
    """The plain step, for rows of one token or none."""
    buffers = session.state.buffers
    engine.capture(session.state, sampled)
    buffers.tokens.copy_(torch.tensor([row or [0] for row in rows], device="cpu"))
    buffers.active.copy_(torch.tensor([len(row) for row in rows], device="cpu"))
    logits = engine.step(session.state, sampled)
    session.lengths = [length + len(row) for length, row in zip(session.lengths, rows, strict=True)]
    return logits


def chain(
    engine: Engine,
    session: Session,
    logits: Tensor,
    rules: Rules,
    budget: int,
    drafter: Drafter,
    ends: Callable[[int, list[int]], bool] | None,
) -> Generator[list[int], None, None]:
    """As `loop.chain`, with each row accepting its own number of tokens. `ends(row, its tokens)` may end a row.

    Rows run ahead of the columns that are yielded, so take them all.
    """
    made: list[list[int]] = [[] for _ in session.lengths]
    waiting: list[deque[int]] = [deque() for _ in made]
    running = [True] * len(made)

    def accept(row: int, picks: Sequence[int], draft: Sequence[int]) -> int:
        for count, (token, guess) in enumerate(zip(picks, [*draft, None], strict=False), 1):
            made[row].append(token)
            stopped = token in rules.stops or token == NO_TOKEN or len(made[row]) == budget
            running[row] = not (stopped or (ends and ends(row, made[row])))
            if token != guess or not running[row]:
                waiting[row] += picks[:count]
                drafter.extend(row, picks[:count])
                return count
        return 0

    def advance() -> None:
        rooms = [budget - len(tokens) - 1 if alive else -1 for tokens, alive in zip(made, running, strict=True)]
        drafts = drafter.propose(rooms)
        rows = [
            [tokens[-1], *draft] if room >= 0 else [] for tokens, draft, room in zip(made, drafts, rooms, strict=True)
        ]
        _make_room(engine, session, max(map(len, rows)), max(rooms))
        if not any(drafts):
            _one_step(engine, session, rows, rules.sampled)
            for row, picks in enumerate(session.state.buffers.tokens.tolist()):
                accept(row, picks if rows[row] else [], [])
            return
        verifier = engine.verifier(session.state, width_for(max(map(len, rows))), rules.sampled)
        verifier.run(rows, [rules.min_new_tokens - len(tokens) for tokens in made], None if rules.sampled else 0)
        counts = [accept(row, picks[: len(rows[row])], drafts[row]) for row, picks in enumerate(verifier.picks())]
        session.keep(verifier, counts)
        engine.report.note_drafts(sum(map(len, drafts)), sum(count - 1 for count in counts if count))

    for row, picks in enumerate(first_pick(engine, session, logits, rules).tolist()):
        accept(row, picks, [])
    while any(waiting) or any(running):
        if all(queue or not alive for queue, alive in zip(waiting, running, strict=True)):
            yield [queue.popleft() if queue else tokens[-1] for queue, tokens in zip(waiting, made, strict=True)]
            continue
        session.interrupted = True
        with plain_modes(engine.layout.device):
            advance()
        session.interrupted = False


class Lookahead:
    """Gives the logits after each column of tokens, from an earlier trial for as long as every row follows its draft.

    It is for callers that choose the tokens themselves. The state lags behind until `settle`.
    """

    def __init__(self, engine: Engine, session: Session, drafter: Drafter) -> None:
        self._engine, self._session, self._drafter = engine, session, drafter
        self._verifier: Verifier | None = None
        self._rows: list[list[int]] = []
        self._counts: list[int] = []

    def feed(self, tokens: Sequence[int], real: Sequence[bool], room: int) -> Tensor:
        """`room` is how many more columns may be fed after this one."""
        for row, token in enumerate(tokens):
            self._drafter.extend(row, [token] if real[row] else [])
        if self._verifier:
            place = max(self._counts)
            if all(row[place : place + 1] == [t] for row, t, on in zip(self._rows, tokens, real, strict=True) if on):
                self._counts = [count + on for count, on in zip(self._counts, real, strict=True)]
                return self._verifier.logits[:, place].clone()
        self.settle()
        engine, session = self._engine, self._session
        with plain_modes(engine.layout.device):
            drafts = self._drafter.propose([room if on else -1 for on in real])
            rows = [[token, *draft] if on else [] for token, draft, on in zip(tokens, drafts, real, strict=True)]
            width = min(len(row) for row in rows if row)  # the shortest draft would end the run anyway
            self._rows, self._counts = [row[:width] for row in rows], list(map(int, real))
            _make_room(engine, session, width, room)
            if width == 1:
                return _one_step(engine, session, self._rows, False).clone()
            self._verifier = engine.verifier(session.state, width_for(width), False)
            return self._verifier.run(self._rows, None)[:, 0].clone()

    def settle(self) -> None:
        verifier, self._verifier = self._verifier, None
        if verifier:
            with plain_modes(self._engine.layout.device):
                self._session.keep(verifier, self._counts)
            drafted = sum(len(row) - 1 for row in self._rows if row)
            self._engine.report.note_drafts(drafted, sum(count - 1 for count in self._counts if count))
