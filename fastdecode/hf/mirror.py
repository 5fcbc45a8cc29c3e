"""Our cache standing in for a user's DynamicCache or StaticCache, which is kept up to date from it."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from fastdecode.digest import digest
from fastdecode.engine.runner import Runner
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
    def __init__(self, model: Any, runner: Runner, stock: Any, batch: int, mask: Tensor | None) -> None:
        bridge.check_convertible(stock)
        bridge.check_layout(runner.layout)
        self.stock, self._config = stock, model.config.get_text_config()
        layout = runner.layout.without_windows(bridge.layers_that_keep_all(stock, runner.layout))
        exact, contents = vars(stock).get(_EXACT) or (None, torch.empty(0))
        self.cache = Cache()
        if exact is not None and exact.texts.layout == layout and contents.equal(_contents(stock).to(contents)):
            self.cache.texts = exact.texts.fork()
            self.cache.texts.model = None  # a stock cache serves any copy of its model
        self._texts = self.cache.bind(model, runner, batch, layout)
        if not self._texts.ledger.columns and not bridge.is_empty(stock):
            if not (columns := bridge.columns_in(stock)):
                raise Obstacle("the stock cache has no attention layer to tell its length")
            fed = inputs.read_mask(None if mask is None else mask[:, :columns], batch, columns)
            bridge.read(stock, self._texts, fed, model.config)
            self._texts.follow(Ledger.of(None, fed))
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
        texts = self._texts
        if any(row.reread for row in texts.rows):
            bridge.empty(self.stock)
            self._written = 0
        for row in texts.rows:
            row.reread = False
        bridge.write(texts, texts.ledger, self.stock, self._config, self._written)
        self._written = texts.ledger.columns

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
        assert self._shown is not None
        contents = _contents(self.stock)
        if not contents.equal(self._shown):
            inputs.check_unmoved(self._written, self._written + int(contents[0] - self._shown[0]))
            bridge.read(self.stock, self._texts, self._texts.ledger.fed, self._config)
            self._shown = contents

    def finish(self, runner: Runner) -> None:
        cache, ledger = self.cache, self._texts.ledger
        holes = (ledger.fed[:, :-1] & ~ledger.fed[:, 1:]).any()
        exact = copy.deepcopy(cache) if holes or ledger.skipped.any() else None
        if ledger.skipped[:, self._written :].any():  # stock code feeds a finished row's EOS and padding too
            self._texts.feed_skipped(runner, ledger.skipped)
        self._write()
        vars(self.stock)[_EXACT] = (exact, _contents(self.stock)) if exact is not None else None
