"""Snapshots of single rows' states, kept between calls so that a prompt's known beginning isn't read again."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fastdecode.cache.layout import Layout
from fastdecode.cache.store import Store
from fastdecode.digest import checksum, stored

MIN_TOKENS = 8  # a further pass over the weights costs about as much as reading this many


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: np.ndarray
    tensors: list[Tensor]  # from `Store.read`
    hidden: Tensor | None  # the last layer's output for the last token

    @property
    def nbytes(self) -> int:
        held = self.tensors if self.hidden is None else [*self.tensors, self.hidden]
        return self.tokens.nbytes + sum(tensor.nbytes for tensor in held)


@dataclass(frozen=True)
class Match:
    snapshot: Snapshot | None = None
    usable: int = 0  # how many of the prompt's tokens it stands for
    shared: int = 0  # how many the prompt has in common with any earlier text
    hidden: Tensor | None = None  # the snapshot's, if it stands for the whole prompt


def _common(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


class Prefixes:
    def __init__(self, layout: Layout, budget: int, most: int = sys.maxsize) -> None:
        """It keeps `budget` bytes, in `most` snapshots at most."""
        self.budget, self._most = budget, most
        self._layout = layout
        self._snapshots: list[Snapshot] = []  # least recently used first
        self._lock = threading.Lock()
        self.epoch = 0  # a call that began before the last `clear` may hold stale state, and saves nothing
        self.follow(())

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Start afresh, and watch `weights`. The model's own must be among them: an alias may count its edits apart."""
        self.weights = weights
        parts = [part for weight in weights for part in stored(weight) if part.numel()] if self.budget else []
        self._counted = [each for each in (*weights, *parts) if not each.is_inference()] if self.budget else []
        self._parts = list({(part.device, part.data_ptr(), part.nbytes): part for part in parts}.values())
        self._versions: list[int] = []
        self._checksum = checksum([])
        self.clear()

    @property
    def nbytes(self) -> int:
        return sum(snapshot.nbytes for snapshot in self._snapshots)

    def __len__(self) -> int:
        return len(self._snapshots)

    def clear(self) -> None:
        with self._lock:
            self._snapshots.clear()
            self.epoch += 1

    def drop_if_stale(self) -> int:
        """Drop the snapshots if torch has counted an edit of a weight, and return the epoch."""
        versions = [weight._version for weight in self._counted]
        if versions != self._versions:
            self.clear()
        self._versions = versions
        return self.epoch

    def drop_if_bytes_differ(self) -> None:
        """Read the weights, and drop the snapshots if they changed. Torch counts no edit through `.data` or numpy."""
        if not self.budget:
            return
        current = checksum(self._parts)
        if not current.equal(self._checksum):
            self.clear()
        self._checksum = current

    def match(self, tokens: np.ndarray, longest: int) -> Match:
        """The snapshot that stands for most of the first `longest` tokens."""
        best, usable, shared = None, 0, 0
        with self._lock:
            for snapshot in self._snapshots:
                common, held = _common(tokens, snapshot.tokens), len(snapshot.tokens)
                shared = max(shared, min(common, len(tokens) - 1))
                if common == held <= longest and (held < len(tokens) or snapshot.hidden is not None):
                    length = held
                else:
                    length = min(common, len(tokens) - 1) if self._layout.can_forget(held) else 0
                if length > usable:
                    best, usable = snapshot, length
            if best:
                self._snapshots.append(self._snapshots.pop(self._snapshots.index(best)))
        return Match(best, usable, shared, best.hidden if best and usable == len(tokens) else None)

    def save(self, epoch: int, tokens: np.ndarray, store: Store, slot: int, hidden: Tensor | None) -> None:
        nbytes = tokens.nbytes + self._layout.state_bytes(len(tokens)) + (0 if hidden is None else hidden.nbytes)
        if len(tokens) < MIN_TOKENS or nbytes > self.budget:
            return
        covers_prefixes = self._layout.can_forget(len(tokens))

        def is_covered(old: Snapshot) -> bool:
            within = _common(old.tokens, tokens) == len(old.tokens)
            return within and (covers_prefixes or len(old.tokens) == len(tokens))

        with self._lock:
            if epoch != self.epoch:
                return
            self._snapshots = [old for old in self._snapshots if not is_covered(old)]
            room = self.budget - nbytes - self.nbytes
            while room < 0 or len(self._snapshots) >= self._most:
                room += self._snapshots.pop(0).nbytes
            self._snapshots.append(Snapshot(tokens, store.read(slot, len(tokens)), hidden))
