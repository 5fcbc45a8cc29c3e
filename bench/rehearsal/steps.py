"""The engine's step functions on a store and a batch of their own, with no scheduler."""

from collections.abc import Callable
from functools import partial

from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.store import Store
from fastdecode.engine.batch import Batch

CAPACITY = 4096


class Rig:
    def __init__(self, decoder: Decoder, backend: str, size: int = 1, width: int = 1, capacity: int = 0) -> None:
        capacity = capacity or CAPACITY
        self.decoder = decoder
        self.store = Store(decoder.layout(), size, capacity)
        self.batch = Batch(self.store, size, width)
        self.context = self.batch.placed(decoder.on(backend), decoder.key_bias(capacity))

    def bound(self, function: Callable[..., None], sampled: bool = False) -> "partial[None]":
        """`function` is `decode`, `verify` or `commit`."""
        return partial(function, self.decoder, self.store.layers, self.batch, self.context, sampled)
