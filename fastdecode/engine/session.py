"""A batch of texts in progress. It owns a state, and swaps it for a larger one as the texts grow."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.cache.layout import Layout, bucket
from fastdecode.cache.pool import Pool
from fastdecode.cache.state import State
from fastdecode.engine.engine import Engine
from fastdecode.engine.kernelcheck import Shape
from fastdecode.engine.prefill import prefill, set_positions
from fastdecode.engine.step import plain_modes
from fastdecode.engine.verify import Verifier

MAX_RESERVED = 4096  # room taken ahead for tokens that may never come


class Session:
    """It refers to its pool weakly: a cache that a user holds keeps no weights and no graphs alive."""

    def __init__(self, layout: Layout, batch: int, pool: Pool | None) -> None:
        self.layout = layout
        self.lengths = [0] * batch  # the host's copy of `buffers.lengths`
        self.interrupted = False  # stopped halfway through an update that can't be undone
        self.restarted = False  # the texts were read again from their start
        self._pool = weakref.ref(pool) if pool else lambda: None
        self._state: State | None = None

    def __del__(self) -> None:
        self._replace(None)

    @property
    def state(self) -> State:
        return self._state or self.reserve(1)

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def join(self, pool: Pool) -> None:
        self._pool = weakref.ref(pool)

    def _replace(self, state: State | None) -> None:
        old, self._state = self._state, state
        if old and (pool := self._pool()):
            pool.give_back(old)

    def _take(self, batch: int, needed: int, wanted: int) -> State:
        if (pool := self._pool()) and pool.layout == self.layout:
            return pool.take(batch, needed, wanted)
        return State(self.layout, batch, self.layout.slots_for(bucket(wanted)))

    def reserve(self, needed: int, more: int = 0) -> State:
        """Have room for `needed` tokens a row. If that takes a new state, make it fit `more` as well."""
        old = self._state
        if old and old.holds(needed):
            return old
        wanted = max(needed + min(more, MAX_RESERVED), 3 * old.capacity // 2 if old else 0)
        if old and old.shown:
            state = State(self.layout, old.bucket, self.layout.slots_for(bucket(wanted)))
            state.adopt_recurrent(old)
        else:
            state = self._take(len(self.lengths), needed, wanted)
        if old:
            state.copy_from(old, old.capacity)
        self._replace(state)
        return state

    def fork(self, rows: Tensor | None = None) -> "Session":
        """An independent copy of all rows, or of those numbered in `rows`."""
        lengths = list(self.lengths) if rows is None else [self.lengths[row] for row in rows.tolist()]
        twin = Session(self.layout, len(lengths), self._pool())
        twin.lengths, twin.interrupted = lengths, self.interrupted
        twin._state = self._take(len(lengths), self.longest, self.state.capacity)
        twin._state.copy_from(self.state, self.longest, rows)
        return twin

    def reorder(self, rows: Tensor) -> None:
        self.state.copy_from(self.state, self.longest, rows.to(self.layout.device))
        self.lengths = [self.lengths[row] for row in rows.tolist()]

    def set_lengths(self, lengths: list[int]) -> None:
        self.lengths = lengths
        self.state.buffers.lengths.copy_(torch.tensor(lengths, device="cpu"))

    def keep(self, verifier: Verifier, counts: Sequence[int]) -> None:
        """Take in the first counts[row] tokens of the verifier's latest trial."""
        verifier.keep(counts)
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]

    def restart(self) -> None:
        self.state.reset()
        self.lengths, self.restarted = [0] * len(self.lengths), True

    def checkpoint(self, may_restart: bool, rows: Sequence[int] | None = None) -> Callable[[], None]:
        """A function that makes the texts, or those in `rows`, again what they are now."""
        lengths, longest, index = list(self.lengths), self.longest, slice(None) if rows is None else list(rows)

        def at_risk() -> list[Tensor]:
            return self.state.filled(longest) if may_restart else self.state.overwritable(longest)

        saved = [tensor[index].clone() for tensor in at_risk()]

        def restore() -> None:
            for tensor, content in zip(at_risk(), saved, strict=True):
                tensor[index] = content
            self.set_lengths([lengths[row] if rows is None or row in rows else n for row, n in enumerate(self.lengths)])
            self.interrupted = False

        return restore

    def feed(self, engine: Engine, inputs: Tensor, real: Tensor, keep: int = 1) -> Tensor:
        """As `prefill`, but a single column of ids goes through the captured step. The logits are the caller's."""
        lengths = [length + count for length, count in zip(self.lengths, real.sum(1).tolist(), strict=True)]

        def pass_for(columns: int) -> Pass:
            return engine.checked(Shape(state.batch, columns, keep, state.capacity))

        with plain_modes(self.layout.device):
            state = self.reserve(max(lengths))
            set_positions(engine.decoder, state, lengths)
            if engine.hooked:  # a hook may look at the cache, when it is too late to do this
                state.wipe_unfilled(self.lengths)
            stepped = inputs.shape[1:] == (1,) and self.longest > 0
            if stepped:
                engine.capture(state, sampled=False)
                state.buffers.tokens.copy_(inputs)
                state.buffers.active.copy_(real[:, 0])
            self.interrupted = True
            if stepped:
                logits = engine.step(state, sampled=False)[:, None].clone()
            else:
                inputs = inputs.to(self.layout.device)
                logits = prefill(engine.decoder, state, pass_for, inputs, real, keep, whole=engine.hooked)
            self.lengths, self.interrupted = lengths, False
        return logits
