"""Checks the code between `generate` and the model's forward, which our token loop replaces."""

from typing import Any

from fastdecode.errors import Obstacle
from fastdecode.guard.code import CALL, Reading, read_class
from fastdecode.guard.origin import defining_class
from fastdecode.guard.overrides import has_hooks, has_own_forward, own_functions

_PREPARE = "prepare_inputs_for_generation"
_FEEDS_THE_CACHE = (_PREPARE, "_update_model_kwargs_for_generation")


def check_entry(model: Any, calls_forward: bool) -> list[Reading]:
    """Raise `Obstacle` if stock's token loop would run code that ours leaves out. Returns the code that it checked.

    With `calls_forward` the loop is stock's own, as in beam search, and it calls the model for each token.
    """
    if has_hooks(model) and not calls_forward:
        raise Obstacle("the model has a forward hook, which the token loop would bypass")
    # accelerate's mixed precision wraps forward in autocast, which the fast path doesn't need.
    if has_own_forward(model, may_autocast=not calls_forward):
        raise Obstacle("the model's forward was replaced, by a hook or a patch")
    roots = (_PREPARE,) if calls_forward else ("_sample", "_prefill", *_FEEDS_THE_CACHE, *CALL)
    # A model's own file may override the methods that prepare inputs, but no other part of the loop.
    reading = read_class(type(model), roots, defining_class(model).__module__)
    preparation = read_class(type(model), _FEEDS_THE_CACHE)
    strict = read_class(type(model), roots)
    strangers = [*reading.strangers, *(name for name in strict.strangers if name not in preparation.strangers)]
    if strangers:
        raise Obstacle(f"the model's class overrides {strangers[0].rpartition('.')[2]} ({strangers[0]} is not stock)")
    for name, _ in own_functions(model, reading):
        if name != _PREPARE:  # PEFT swaps this one for the length of each call, so `served.check_preparation` checks it
            raise Obstacle(f"the model's {name} was replaced")
    return [reading, preparation, strict]
