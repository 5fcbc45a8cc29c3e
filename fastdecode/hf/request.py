"""Decides whether the fast path serves a `generate` call, and sets the call up."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import StaticCache

from fastdecode.engine.engine import Engine
from fastdecode.errors import Obstacle
from fastdecode.hf import bridge, inputs
from fastdecode.hf.cache import Cache
from fastdecode.hf.inputs import Turn
from fastdecode.hf.ledger import Ledger
from fastdecode.hf.runtime import runtime_of
from fastdecode.hf.speculation import CARRIER

_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_SOURCE = "_fastdecode_source"


def check_config(model: Any, config: Any, mode: Any, kwargs: dict[str, Any]) -> None:
    """Raise `Obstacle` for a `generate` feature that only stock code has."""
    if isinstance(obstacle := getattr(config, CARRIER, None), Obstacle):
        raise obstacle
    if mode.value not in _MODES:
        raise Obstacle(f"this kind of {mode.value} is not served")
    if getattr(config, "is_assistant", False):
        raise Obstacle("the model is the assistant of a call that runs stock code")
    if any(word in (config.cache_implementation or "") for word in ("offloaded", "quantized")):
        raise Obstacle(f"cache_implementation is {config.cache_implementation!r}")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name, False):
            raise Obstacle(f"{name} was passed")
    inputs.check_arguments(kwargs)
    owner = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if owner is not model:  # PEFT puts its own in place for the length of a call
        peft = getattr(owner, "active_peft_config", None)
        if peft is None:
            raise Obstacle("prepare_inputs_for_generation was replaced")
        if peft.is_prompt_learning:
            raise Obstacle(f"the PEFT adapter uses prompt learning ({peft.peft_type.value.lower()})")
        if getattr(peft, "alora_invocation_tokens", None):
            raise Obstacle("the PEFT adapter is an activated LoRA")


@dataclass(frozen=True)
class Request:
    engine: Engine
    cache: Cache
    turn: Turn
    budget: int
    stock: Any  # the user's own DynamicCache or StaticCache, which `cache` stands in for

    @contextmanager
    def serving(self, model: Any) -> Iterator[None]:
        """A failure inside leaves the user's cache as it was. Success brings a stock one up to date."""
        start = self.cache.get_seq_length()
        runtime_of(model).report.fast_calls += 1
        with self.cache._atomic(self.engine):
            yield
        if self.stock is not None:
            self._write_back(model, start)

    def _write_back(self, model: Any, start: int) -> None:
        cache, ledger = self.cache, self.cache._ledger
        assert cache._session is not None
        holes = (ledger.fed[:, :-1] & ~ledger.fed[:, 1:]).any()
        exact = copy.deepcopy(cache) if holes or ledger.skipped.any() else None
        if ledger.skipped.any():  # stock code takes in a finished row's EOS and padding too
            cache._feed(self.engine, ledger.ids[:, :0], Ledger.empty(len(ledger.ids)), revived=ledger.skipped)
        bridge.write(cache._session, cache._ledger, self.stock, model.config, start)
        # Columns can't express gaps in a row, so the exact state goes along for as long as nobody changes theirs.
        vars(self.stock)[_SOURCE] = (exact, bridge.checksum(self.stock)) if exact is not None else None


def _stand_in(model: Any, engine: Engine, stock: Any, batch: int, mask: Tensor | None) -> Cache:
    bridge.check_convertible(stock)
    bridge.check_layout(engine.layout)
    if bridge.is_empty(stock):
        return Cache()
    exact, checksum = vars(stock).get(_SOURCE) or (None, None)
    if exact is not None and checksum is not None and checksum.equal(bridge.checksum(stock)):
        return copy.deepcopy(exact)
    if not (columns := bridge.columns_in(stock)):
        raise Obstacle("the stock cache has no attention layer to tell its length")
    cache = Cache()
    session = cache._bind(model, engine, batch)
    fed = inputs.read_mask(None if mask is None else mask[:, :columns], batch, columns)
    bridge.read(stock, session, fed)
    cache._ledger = Ledger.of(None, fed)
    return cache


def open_request(model: Any, input_ids: Tensor, given: Any, config: Any, kwargs: dict[str, Any]) -> Request:
    """`input_ids` and `kwargs` are as `generate` has prepared them, and `given` is the user's cache, if any."""
    runtime = runtime_of(model)
    engine, batch, mask = runtime.engine(model), len(input_ids), kwargs.get("attention_mask")
    stock = None if given is None or isinstance(given, Cache) else given
    cache = Cache() if given is None else given if stock is None else _stand_in(model, engine, stock, batch, mask)
    cache._bind(model, engine, batch)
    past = cache._ledger

    prompt = input_ids if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    covered = getattr(config, "_mask_length", prompt.shape[1]) if mask is None else mask.shape[1]
    if covered == prompt.shape[1] and past.columns:  # the prompt repeats the cached columns
        if covered <= past.columns:
            raise ValueError(
                f"fastdecode: the cache already holds {past.columns} tokens, and the input has only {covered}. Pass "
                "the whole text, or the new tokens with an attention_mask that covers the whole text."
            )
        if prompt.dim() == 2:
            inputs.warn_if_diverged(past, prompt)
        prompt = prompt[:, past.columns :]
    turn = inputs.read_turn(engine, past, prompt, kwargs)
    inputs.check_prompt(turn, past)

    budget = config.max_length - input_ids.shape[1]
    inputs.check_length(turn.longest(past) + budget, runtime.options.max_length)
    if isinstance(stock, StaticCache):
        _check_static(stock, model.config, past.columns + prompt.shape[1] + budget - 1)
    with torch.no_grad():
        assert cache._session is not None
        cache._session.reserve(turn.longest(past), budget)
    return Request(engine, cache, turn, budget, stock)


def _check_static(stock: Any, config: Any, columns: int) -> None:
    for layer in stock.layers:
        room = getattr(layer, "max_cache_len", None) or columns
        if room < columns and not (layer.is_sliding and room == config.sliding_window):
            raise ValueError(f"fastdecode: the StaticCache has room for {room} tokens, and the text may need {columns}")
