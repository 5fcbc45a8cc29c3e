"""Decides whether the fast path serves a `generate` call, and sets the call up."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdecode.engine.engine import Engine
from fastdecode.errors import Obstacle
from fastdecode.hf import bridge, inputs, served
from fastdecode.hf.cache import Cache
from fastdecode.hf.inputs import Turn
from fastdecode.hf.interrupts import all_or_nothing
from fastdecode.hf.ledger import UNKNOWN
from fastdecode.hf.mirror import Mirror
from fastdecode.hf.runtime import runtime_of
from fastdecode.hf.speculation import CARRIER

Result = TypeVar("Result")


def check_config(model: Any, config: Any, mode: Any, kwargs: dict[str, Any]) -> None:
    """Raise `Obstacle` for a `generate` feature that only stock code has."""
    if isinstance(obstacle := getattr(config, CARRIER, None), Obstacle):
        raise obstacle
    served.check_config(config, mode)
    served.check_forward_arguments(kwargs)
    owner = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if owner is not model:  # PEFT puts its own in place for the length of a call
        peft = getattr(owner, "active_peft_config", None)
        if peft is None:
            raise Obstacle("prepare_inputs_for_generation was replaced")
        if peft.is_prompt_learning:
            raise Obstacle(f"the PEFT adapter uses prompt learning ({peft.peft_type.value.lower()})")
        if getattr(peft, "alora_invocation_tokens", None):
            raise Obstacle("the PEFT adapter is an activated LoRA")


@dataclass
class Request:
    model: Any
    engine: Engine
    cache: Cache
    turn: Turn
    budget: int
    mirror: Mirror | None  # of the user's own DynamicCache or StaticCache, which `cache` stands in for
    held: bool  # the user has the cache already

    @property
    def users_cache(self) -> Any:
        return self.mirror.stock if self.mirror else self.cache

    def serve(self, work: Callable[[], Result]) -> Result:
        """A failure leaves the user's cache as it was. Success brings a stock one up to date."""
        runtime_of(self.model).report.fast_calls += 1

        def whole() -> Result:
            result = work()
            if self.mirror:
                self.mirror.finish(self.engine)
            return result

        if not self.held:
            return whole()
        undo = bridge.checkpoint(self.mirror.stock) if self.mirror else self.cache._checkpoint(self.engine)
        return all_or_nothing(whole, undo)


def open_request(
    model: Any, input_ids: Tensor, given: Any, config: Any, max_length: float, kwargs: dict[str, Any]
) -> Request:
    """`input_ids` and `kwargs` are as `generate` has prepared them, and `given` is the user's cache, if any."""
    runtime = runtime_of(model)
    engine, batch, mask = runtime.engine(model), len(input_ids), kwargs.get("attention_mask")
    mirror = None if given is None or isinstance(given, Cache) else Mirror(model, engine, given, batch, mask)
    cache = mirror.cache if mirror else Cache() if given is None else given
    session, past = cache._bind(model, engine, batch), cache._ledger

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
            if mirror:  # a stock cache doesn't know its ids, which LongRoPE and drafts need
                ids = past.ids.where(past.ids != UNKNOWN, prompt[:, : past.columns].cpu())
                cache._ledger = past = replace(past, ids=ids)
        prompt = prompt[:, past.columns :]
    turn = inputs.read_turn(engine, past, prompt, kwargs)
    inputs.check_prompt(turn, past)

    budget = max(1, math.ceil(min(max_length, 1 << 60)) - input_ids.shape[1])
    inputs.check_length(turn.longest(past) + budget, runtime.options.max_length)
    if mirror:
        mirror.check_room(past.columns + prompt.shape[1] + budget - 1)
    with torch.no_grad():
        session.reserve(turn.longest(past), budget)
    return Request(model, engine, cache, turn, budget, mirror, held=given is not None)
