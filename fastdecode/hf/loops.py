"""Notices a hand-written decode loop on a stock cache, which runs stock code, and tells its author how to be fast."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import transformers

from fastdecode.guard.origin import within
from fastdecode.hf.runtime import runtime_of

ADVICE = "start the loop with past_key_values=fastdecode.Cache()"  # every family takes our cache under this name


def _holds_text(cache: Any) -> bool:
    """Whether a stock cache has any state. It asks the layers, since a cache without attention has no length."""
    for layer in getattr(cache, "layers", ()):
        recurrent = getattr(layer, "has_previous_state", False)
        if any(recurrent.values()) if isinstance(recurrent, dict) else recurrent:
            return True
        if getattr(layer, "keys", None) is not None and layer.get_seq_length() > 0:
            return True
    return False


def _is_inside_generate() -> bool:
    """Whether any model's `generate` is the caller, as in a fallback, guidance or another model's drafting."""
    frame = inspect.currentframe()
    while frame and not within(frame.f_globals.get("__name__") or "", "transformers.generation"):
        frame = frame.f_back
    return frame is not None


def notice(model: Any, values: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
    """Warn if a stock forward without gradients is about to continue a stock cache that is among `values`."""
    cache = next((value for value in values if isinstance(value, transformers.Cache)), None)
    if cache is None or kwargs.get("labels") is not None or _is_inside_generate() or not _holds_text(cache):
        return
    report = runtime_of(model).report
    report.stock_loop_calls += 1
    report.warn(f"this loop runs stock code, because it continues a stock cache. To make it fast, {ADVICE}")
