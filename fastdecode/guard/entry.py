"""Checks the code between `generate` and the model's forward, which our token loop replaces."""

from typing import Any

from fastdecode.errors import Obstacle
from fastdecode.guard.code import CALL, CallGraph, class_graph
from fastdecode.guard.origin import defining_class
from fastdecode.guard.overrides import has_hooks, has_own_forward, own_functions

_PREPARE = "prepare_inputs_for_generation"
_FEEDS_THE_CACHE = (_PREPARE, "_update_model_kwargs_for_generation")


def check_entry(model: Any, calls_forward: bool) -> list[CallGraph]:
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
    graph = class_graph(type(model), roots, defining_class(model).__module__)
    preparation = class_graph(type(model), _FEEDS_THE_CACHE)
    strict = class_graph(type(model), roots)
    non_stock = [*graph.non_stock, *(name for name in strict.non_stock if name not in preparation.non_stock)]
    if non_stock:
        raise Obstacle(f"the model's class overrides {non_stock[0].rpartition('.')[2]} ({non_stock[0]} is not stock)")
    for name, _ in own_functions(model, graph):
        if name != _PREPARE:  # PEFT swaps this one for the length of each call, so `served.check_preparation` checks it
            raise Obstacle(f"the model's {name} was replaced")
    return [graph, preparation, strict]
