"""Drafts from a smaller model, which takes its own greedy steps and is then put back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode.engine.drafts import WIDTHS, Rate, best_length, width_for
from fastdecode.engine.engine import Engine
from fastdecode.engine.loop import Rules, first_pick
from fastdecode.engine.prefill import set_positions
from fastdecode.engine.session import Session
from fastdecode.engine.step import plain_modes

_OVERHEAD = 0.02  # of a draft token, in plain steps of the main model, beyond its share of the bytes
_MOST_COST = 0.3  # whoever passes an assistant as large as the model still wants it used


def _nbytes(engine: Engine) -> int:
    return sum(weight.nbytes for weight in engine.decoder.weights())


class Assistant:
    def __init__(self, engine: Engine, main: Engine, texts: Sequence[Sequence[int]], limit: int) -> None:
        self._engine, self._limit, self._device = engine, min(limit, WIDTHS[-1] - 1), main.layout.device.type
        self._vocabulary = min(engine.decoder.embedding.outputs, main.decoder.embedding.outputs)
        self._cost = min(_MOST_COST, _OVERHEAD + _nbytes(engine) / max(1, _nbytes(main)))
        self._session = Session(engine.layout, len(texts), engine.pool)
        self._unread = [list(text) for text in texts]
        self._guesses: list[list[int]] = [[] for _ in texts]
        self._rate, self._idle, self._patience = Rate(3, 4), 0, 8

    def extend(self, row: int, tokens: Sequence[int]) -> None:
        self._unread[row] += tokens
        for token in tokens:
            if guess := self._guesses[row]:
                self._rate.note(guess[0] == token)
                self._guesses[row] = guess[1:] if guess[0] == token else []

    def propose(self, rooms: Sequence[int]) -> list[list[int]]:
        chances = [[self._rate.value] * min(room, self._limit) for room in rooms if room >= 0]
        length = best_length(chances, self._device, self._cost)
        self._idle = 0 if length else self._idle + 1
        if self._idle >= self._patience:  # only a draft shows whether drafts have got better
            length, self._idle, self._patience = 1, 0, 2 * self._patience
        if not length:
            return [[] for _ in rooms]
        with plain_modes(self._engine.layout.device):
            drafted = self._draft(self._catch_up(length), length)
        self._guesses = [
            [min(token, self._vocabulary - 1) for token in tokens[: max(room, 0)]]
            for tokens, room in zip(drafted, rooms, strict=True)
        ]
        return list(self._guesses)

    def _catch_up(self, more: int) -> Tensor:
        """Take in what the rows have gained, and return the logits after it."""
        engine, session, rows = self._engine, self._session, self._unread
        self._unread, counts = [[] for _ in rows], [len(row) for row in rows]
        session.reserve(session.longest + max(counts) + more, 256)
        if session.longest and 1 < max(counts) <= WIDTHS[-1]:
            verifier = engine.verifier(session.state, width_for(max(counts)), False)
            set_positions(engine.decoder, session.state, session.lengths)
            logits = verifier.run(rows, None)[range(len(rows)), [count - 1 for count in counts]]
            session.keep(verifier, counts)
            return logits
        width = max(1, *counts)
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device="cpu")
        real = torch.arange(width, device="cpu") >= width - torch.tensor(counts, device="cpu")[:, None]
        return session.feed(engine, ids, real)[:, 0]

    def _draft(self, logits: Tensor, length: int) -> list[list[int]]:
        engine, session = self._engine, self._session
        columns = [first_pick(engine, session, logits, Rules()).clone()]
        if length > 1:
            with session.state.put_back(length - 1):
                for _ in range(length - 1):
                    engine.step(session.state, False)
                    columns.append(session.state.buffers.tokens.clone())
        return torch.cat(columns, dim=1).tolist()
