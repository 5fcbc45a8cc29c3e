"""Idle stores, kept so that the next call finds its step already captured."""

import threading
import weakref

from fastdecode.cache.layout import Layout, batch_bucket, bucket
from fastdecode.cache.store import MAX_RESERVED, Store, fits

MAX_IDLE = 4
MAX_IDLE_BYTES = 1 << 30  # the latest store is kept whatever its size


class Pool:
    """With `pads_batches`, batches of similar size share a store, and so its captured steps."""

    def __init__(self, layout: Layout, max_length: int | None = None, pads_batches: bool = False) -> None:
        self.layout = layout
        self._max_length, self._pads_batches = max_length, pads_batches
        self._idle: list[Store] = []  # least recently used first
        self.warmed: weakref.WeakSet[Store] = weakref.WeakSet()  # these stay however long they go unused
        self._lock = threading.RLock()  # reentrant: the garbage collector may give a store back at any moment

    @property
    def idle(self) -> list[Store]:
        return list(self._idle)

    def take(self, rows: int, needed: int, more: int = 0) -> Store:
        """An empty store with room for `needed` tokens a row, and for `more` unless memory is short."""
        wanted = needed + min(more, MAX_RESERVED)
        if self._max_length:
            needed = wanted = max(needed, self._max_length)
        slots = batch_bucket(rows) if self._pads_batches else rows
        with self._lock:
            roomy = [store for store in reversed(self.idle) if rows <= store.slots <= slots and store.holds(wanted)]
            if store := min(roomy, key=lambda store: (store not in self.warmed, store.capacity), default=None):
                self._idle.remove(store)
                store.clear(slice(rows))
                store.updating = False
                return store
            capacity = self._capacity(wanted)
            if not fits(self.layout, slots, capacity, spare=True):
                self._idle.clear()
            if not fits(self.layout, slots, capacity, spare=True):
                capacity = self._capacity(needed)
        return Store(self.layout, slots if fits(self.layout, slots, capacity) else rows, capacity)

    def _capacity(self, tokens: int) -> int:
        return self.layout.capacity_for(tokens if self._max_length else bucket(tokens))

    def give_back(self, store: Store) -> None:
        if store.shown or store.layout != self.layout:
            return
        with self._lock:
            self._idle.append(store)
            nbytes = 0
            for newer, idle in enumerate(each for each in reversed(self.idle) if each not in self.warmed):
                nbytes += idle.nbytes
                if idle in self._idle and newer and (newer >= MAX_IDLE or nbytes > MAX_IDLE_BYTES):
                    self._idle.remove(idle)
