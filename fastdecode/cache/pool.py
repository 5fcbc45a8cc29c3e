"""Idle states, kept so that the next call finds its step already captured."""

import threading

from fastdecode.cache.layout import Layout, batch_bucket, bucket
from fastdecode.cache.state import State, fits

MAX_IDLE = 4
MAX_IDLE_BYTES = 1 << 30  # the latest state is kept whatever its size
_SHARE_FOR_LATER = 0.75  # of the free memory: the most that a state takes for tokens that may never come


class Pool:
    """With `pads_batches`, batches of similar size share a state, and so its captured steps."""

    def __init__(self, layout: Layout, max_length: int | None, pads_batches: bool) -> None:
        self.layout = layout
        self.max_length = max_length
        self._pads_batches = pads_batches
        self._idle: list[State] = []  # least recently used first
        self._kept: set[tuple[int, int]] = set()
        self._lock = threading.RLock()  # reentrant: the garbage collector may give a state back at any moment

    @property
    def idle(self) -> list[State]:
        return list(self._idle)

    def take(self, batch: int, needed: int, wanted: int) -> State:
        """An empty state with room for `wanted` tokens a row, or for `needed` if memory is short."""
        if self.max_length:
            needed = wanted = max(needed, self.max_length)
        rows = batch_bucket(batch) if self._pads_batches else batch
        with self._lock:
            roomy = [state for state in self.idle if batch <= state.bucket <= rows and state.holds(wanted)]
            if state := min(reversed(roomy), key=lambda state: state.capacity, default=None):
                self._idle.remove(state)
                state.resize(batch)
                state.reset()
                return state
            capacity = self._capacity(wanted)
            if not fits(self.layout, rows, capacity, _SHARE_FOR_LATER):
                self._idle.clear()
            if not fits(self.layout, rows, capacity, _SHARE_FOR_LATER):
                capacity = self._capacity(needed)
            if not fits(self.layout, rows, capacity):
                rows = batch
        state = State(self.layout, rows, capacity)
        state.resize(batch)
        return state

    def _capacity(self, tokens: int) -> int:
        return self.layout.slots_for(tokens if self.max_length else bucket(tokens))

    def keep(self, state: State) -> None:
        """From now on, one idle state of this size stays however long it goes unused."""
        self._kept.add((state.bucket, state.capacity))

    def give_back(self, state: State) -> None:
        if state.shown or state.layout != self.layout:
            return
        with self._lock:
            self._idle.append(state)
            kept, count, nbytes = set(self._kept), 0, 0
            for idle in reversed(self.idle):
                if (size := (idle.bucket, idle.capacity)) in kept:
                    kept.remove(size)
                    continue
                count += 1
                nbytes += idle.nbytes
                if idle in self._idle and count > 1 and (count > MAX_IDLE or nbytes > MAX_IDLE_BYTES):
                    self._idle.remove(idle)
