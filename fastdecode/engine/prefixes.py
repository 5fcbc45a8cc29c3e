"""Snapshots of single rows' states, kept between calls so that a prompt's known beginning isn't read again."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastdecode.cache.layout import Layout
from fastdecode.cache.store import Store
from fastdecode.digest import digest, stored

MIN_TOKENS = 8  # a further pass over the weights costs about as much as reading this many
_PROBED = 256  # elements of each weight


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


def _scattered(weight: Tensor) -> Tensor:
    """Places that favour no row or column, as any fixed stride would."""
    places = np.random.default_rng(0).integers(weight.numel(), size=_PROBED)
    return torch.from_numpy(places).to(weight.device)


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
        """Start afresh, and watch `weights`. They must be the model's own: an alias may count its edits apart."""
        self.weights = weights
        parts = [part for weight in weights for part in stored(weight) if part.numel()] if self.budget else []
        self._uncounted = [part for part in parts if part.is_inference()]
        self._counted = [each for each in (*weights, *parts) if not each.is_inference()] if self.budget else []
        plain = (part for part in parts if type(part) in (Tensor, torch.nn.Parameter) and not part.is_meta)
        self._probes = [(part, _scattered(part)) for part in plain if not part.is_inference()]
        self._versions: list[int] = []
        self._digest = digest([])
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
        """Drop the snapshots if a weight was edited in place, and return the epoch.

        Torch counts edits, except those of inference tensors, of which every byte is read, and those through `.data`,
        of which a sample of each weight catches the dense ones.
        """
        if not self.budget:
            return self.epoch
        versions = [weight._version for weight in self._counted]
        samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for weight, places in self._probes:
            samples.setdefault((weight.device, weight.dtype), []).append(weight.detach().take(places))
        current = digest([*self._uncounted, *map(torch.cat, samples.values())])
        if versions != self._versions or not current.equal(self._digest):
            self.clear()
        self._versions, self._digest = versions, current
        return self.epoch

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
