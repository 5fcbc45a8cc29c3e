"""Our cache standing in for a user's DynamicCache or StaticCache, which is kept up to date from it."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from fastdecode.digest import digest
from fastdecode.engine.engine import Engine
from fastdecode.errors import Obstacle
from fastdecode.hf import bridge, inputs
from fastdecode.hf.cache import Cache
from fastdecode.hf.ledger import Ledger

# Columns can't express gaps in a row, so the exact state goes along with a stock cache until anyone changes that.
_EXACT = "_fastdecode_source"


def _contents(stock: Any) -> Tensor:
    return torch.cat(
        [torch.tensor([bridge.columns_in(stock)], device="cpu"), digest(bridge.tensors_of(stock)).flatten()]
    )


class Mirror:
    def __init__(self, model: Any, engine: Engine, stock: Any, batch: int, mask: Tensor | None) -> None:
        bridge.check_convertible(stock)
        bridge.check_layout(engine.layout)
        self.stock, self._config = stock, model.config
        layout = engine.layout.without_windows(bridge.layers_that_keep_all(stock, engine.layout))
        exact, contents = vars(stock).get(_EXACT) or (None, torch.empty(0))
        if exact is not None and exact._session.layout == layout and contents.equal(_contents(stock).to(contents)):
            self.cache = copy.deepcopy(exact)
            self.cache._model = None  # a stock cache serves any copy of its model
            self.cache._bind(model, engine, batch)
        else:
            self.cache = Cache()
            session = self.cache._bind(model, engine, batch, layout)
            if not bridge.is_empty(stock):
                if not (columns := bridge.columns_in(stock)):
                    raise Obstacle("the stock cache has no attention layer to tell its length")
                fed = inputs.read_mask(None if mask is None else mask[:, :columns], batch, columns)
                bridge.read(stock, session, fed, model.config)
                self.cache._ledger = Ledger.of(None, fed)
        self._written = self.cache.get_seq_length()
        self._shown: Tensor | None = None  # what the stock cache held when the user's code last had it

    def check_room(self, columns: int) -> None:
        for layer in self.stock.layers if isinstance(self.stock, StaticCache) else ():
            room = getattr(layer, "max_cache_len", None) or columns
            if room < columns and not (layer.is_sliding and room == self._config.sliding_window):
                raise ValueError(
                    f"fastdecode: the StaticCache has room for {room} tokens, and the text may need {columns}"
                )

    def _write(self) -> None:
        cache = self.cache
        assert cache._session is not None
        if cache._session.restarted:
            bridge.empty(self.stock)
            self._written, cache._session.restarted = 0, False
        bridge.write(cache._session, cache._ledger, self.stock, self._config, self._written)
        self._written = cache.get_seq_length()

    def show(self) -> None:
        """Bring the stock cache up to date, before the user's code runs."""
        if self._shown is not None and not self._shown.equal(_contents(self.stock)):
            raise ValueError(
                "fastdecode: a hook changed the stock cache in the middle of a step, which can't take effect. Change "
                "it from a logits processor, or use a fastdecode.Cache."
            )
        self._write()
        self._shown = _contents(self.stock)

    def take_edits(self) -> None:
        """After the user's code has run."""
        assert self.cache._session is not None and self._shown is not None
        contents = _contents(self.stock)
        if not contents.equal(self._shown):
            inputs.check_unmoved(self._written, self._written + int(contents[0] - self._shown[0]))
            bridge.read(self.stock, self.cache._session, self.cache._ledger.fed, self._config)
            self._shown = contents

    def finish(self, engine: Engine) -> None:
        cache, ledger = self.cache, self.cache._ledger
        holes = (ledger.fed[:, :-1] & ~ledger.fed[:, 1:]).any()
        exact = copy.deepcopy(cache) if holes or ledger.skipped.any() else None
        if ledger.skipped[:, self._written :].any():  # stock code takes in a finished row's EOS and padding too
            cache._feed(engine, ledger.ids[:, :0], Ledger.empty(len(ledger.ids)), revived=ledger.skipped)
        self._write()
        vars(self.stock)[_EXACT] = (exact, _contents(self.stock)) if exact is not None else None
