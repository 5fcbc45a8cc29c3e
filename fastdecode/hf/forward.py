"""`model(input_ids, cache)` with our cache: the captured step, for hand-written loops and for beam search."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from fastdecode import families
from fastdecode.cache.layout import KV, Layout
from fastdecode.errors import Obstacle
from fastdecode.hf import bridge, inputs, served
from fastdecode.hf.cache import Cache
from fastdecode.hf.interrupts import all_or_nothing, uninterrupted
from fastdecode.hf.ledger import Ledger
from fastdecode.hf.runtime import runtime_of


def forward(model: Any, stock_forward: Callable[..., Any], name: str, cache: Cache, kwargs: dict[str, Any]) -> Any:
    """`name` is what the model's own forward calls the cache."""
    ids, embeddings = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    if (ids is None) == (embeddings is None):
        raise ValueError("fastdecode: pass exactly one of input_ids and inputs_embeds")
    given: Any = embeddings if ids is None else ids
    inputs.check_shapes(given, None, 0)
    cache._check_fits(model, len(given))
    try:
        output = CausalLMOutputWithPast(logits=_fast(model, cache, given, kwargs), **{inputs.CACHE_FIELD: cache})
        setattr(output, name, cache)
    except Obstacle as obstacle:
        runtime_of(model).report.fall_back(str(obstacle))
        output = _through_stock(model, stock_forward, name, cache, given, kwargs)
    wants_dict = kwargs.get("return_dict")
    return output if (model.config.return_dict if wants_dict is None else wants_dict) else output.to_tuple()


def _fast(model: Any, cache: Cache, given: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
    runtime = runtime_of(model)
    served.check_forward_arguments(kwargs)
    for flag in ("output_attentions", "output_hidden_states"):
        if kwargs.get(flag) is None and getattr(model.config, flag, False):
            raise Obstacle(f"config.{flag} is set")
    engine = runtime.engine(model)
    cache._bind(model, engine, len(given))
    turn = inputs.read_turn(engine, cache._ledger, given, kwargs)
    if runtime.options.max_length:
        inputs.check_length(turn.longest(cache._ledger), runtime.options.max_length)
    columns, wanted = given.shape[1], kwargs.get("logits_to_keep")
    keep = min(wanted, columns) if isinstance(wanted, int) and wanted > 0 else columns
    feed = partial(cache._feed, engine, turn.inputs, turn.new, revived=turn.revived, keep=keep)
    if columns == 1 and not turn.revived.any() and not engine.has_foreign_modules:
        with uninterrupted():  # one short call that runs none of the user's code, so it needs no copy to go back to
            logits = feed()
    else:
        logits = all_or_nothing(feed, cache._checkpoint(engine))
    return logits[:, wanted] if isinstance(wanted, torch.Tensor) else logits


def _check_stock_can_go_on(layout: Layout, past: Ledger, new: Ledger) -> None:
    """Stock code lets padding into recurrent state and windows, and starts Mamba's scan from zero."""
    specs, padded = layout.specs(), not new.fed.all()
    if past.columns and padded and not all(isinstance(spec, KV) and not spec.window for spec in specs):
        what = "new tokens with padding"
    elif (
        past.columns
        and new.columns > 1
        and any(len(getattr(layer.get("ssm"), "size", ())) == 2 for layer in layout.layers)
    ):
        what = "several new tokens at once"
    else:
        return
    raise ValueError(
        f"fastdecode: this call needs stock code, which can't add {what} to this model's cache. Pass the whole text "
        "without a cache."
    )


def _through_stock(
    model: Any, stock_forward: Callable[..., Any], name: str, cache: Cache, given: torch.Tensor, kwargs: dict[str, Any]
) -> Any:
    """Copy the state to a DynamicCache, run stock code on that, and copy the result back."""
    if not families.defining_class(model).__module__.startswith("transformers."):
        raise ValueError(f"fastdecode: this call needs {type(model).__name__}'s own code, which can't use our cache")
    batch, columns = given.shape[:2]
    mask = kwargs.get("attention_mask")
    flat = mask is None or (isinstance(mask, torch.Tensor) and mask.dim() <= 2)
    real = inputs.read_mask(mask if flat else None, batch, cache.get_seq_length() + columns)
    revived = cache._ledger.skipped & real[:, :-columns] if cache.get_seq_length() else None
    if cache._session is None or revived is None or revived.any():
        try:
            engine = runtime_of(model).engine(model)
        except Obstacle as obstacle:
            raise ValueError(f"fastdecode: this cache can't be used, because {obstacle}. Use a DynamicCache.") from None
        cache._bind(model, engine, batch)
        if revived is not None:
            with uninterrupted():
                cache._feed(engine, cache._ledger.ids[:, :0], Ledger.empty(batch), revived=revived)
    session, past = cache._session, cache._ledger
    assert session is not None
    new = Ledger.of(kwargs.get("input_ids"), real[:, -columns:])
    ledger = past.settled(past.fed) + new

    _check_stock_can_go_on(session.layout, past, new)
    # Stock's windows count columns, so it gets each row's past without gaps, as if it had been padded on the left.
    shown = (
        Ledger.of(None, past.fed.sort(dim=1).values) if flat and not (past.fed & ~real[:, :-columns]).any() else past
    )
    stock, fed = DynamicCache(config=model.config), (shown + new).fed
    bridge.write(session, shown, stock, model.config, 0)
    for layer in stock.layers:
        if getattr(layer, "is_sliding", False):
            layer.activate_past_recording()  # so that it drops nothing that our ring still needs
    if flat:
        visible = fed & real if shown is past else fed
        attends = any("keys" in layer for layer in session.layout.layers)
        positions = (fed.cumsum(1) - 1).clamp(min=0)[:, -columns:].to(given.device)
        given_positions = kwargs.get("position_ids")
        kwargs = kwargs | {"attention_mask": (visible if attends else new.fed).long().to(given.device)}
        kwargs["position_ids"] = positions if given_positions is None else given_positions
    output = stock_forward(**(kwargs | {name: stock, "use_cache": True, "return_dict": True}))
    if bridge.columns_in(stock) not in (0, ledger.columns):  # as Falcon-H1 does to a batch in transformers 5.17
        raise ValueError("fastdecode: this call needs stock code, which gave this model's cache a wrong length")
    with uninterrupted():
        bridge.read(stock, session, fed, model.config)
        cache._ledger = ledger
    output[name] = cache
    return output
