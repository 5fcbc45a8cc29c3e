"""The functions that a model looks up by name in transformers' registries, and the caches that stock code would use."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import cache_utils, masking_utils, modeling_rope_utils, modeling_utils
from transformers.integrations import moe

from fastdecode.guard.code import CallGraph, class_graph, function_graph
from fastdecode.guard.fingerprint import Fingerprint, class_parts
from fastdecode.guard.origin import defining_class, unwrapped

_CACHES = (cache_utils.DynamicCache, cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name)) - {"attention", "mm"}


def _entry(kind: str, space: dict[str, Any], table: str, key: str, required: bool = False) -> CallGraph:
    """The call graph of a registry's entry. A stock entry's name matches its key, as `sdpa_mask` matches "sdpa"."""
    registry: Mapping[str, Any] = space[table]
    label, function = f"the {kind} function {key!r}", registry.get(key)
    parts = [registry] if isinstance(registry, dict) else [*class_parts(type(registry)), registry, vars(registry)]
    parts += [getattr(registry, name) for name in ("_global_mapping", "_local_mapping") if hasattr(registry, name)]
    if function is None:
        return CallGraph((), (label,) if required else (), frozenset(), Fingerprint(parts, [(space, table)]))
    if type(function) is partial and function.keywords.keys() <= {"implementation"} and not function.args:
        function = function.func  # flash attention with a kernel from the hub
    graph = function_graph(label, function)
    named = _words(key) & _words(getattr([*unwrapped(function)][-1], "__name__", ""))
    fingerprint = Fingerprint([*parts, *graph.fingerprint.containers], [(space, table), *graph.fingerprint.lookups])
    return replace(graph, non_stock=graph.non_stock if named else (label,), fingerprint=fingerprint)


def registry_graphs(model: Any) -> Iterator[CallGraph]:
    modules = list(model.modules())
    file = getattr(sys.modules.get(defining_class(model).__module__), "__dict__", {})
    configs = [config for module in modules if (config := vars(module).get("config")) is not None]
    space = file if "ALL_ATTENTION_FUNCTIONS" in file else vars(modeling_utils)
    for key in {getattr(config, "_attn_implementation", None) or "eager" for config in configs}:
        yield _entry("attention", space, "ALL_ATTENTION_FUNCTIONS", key)
        yield _entry("mask", vars(masking_utils), "ALL_MASK_ATTENTION_FUNCTIONS", key, not key.startswith("paged|"))
    if any(hasattr(type(module), "_apply_gate") for module in modules):
        keys = {getattr(config, "_experts_implementation", None) or "eager" for config in configs}
        for key in keys | ({"grouped_mm", "batched_mm"} if "auto" in keys else set()):
            yield _entry("experts", vars(moe), "ALL_EXPERTS_FUNCTIONS", key)
    for key in ("dynamic", "longrope"):  # other kinds keep fixed frequencies in a buffer, which is read directly
        if any(vars(module).get("rope_type") == key for module in modules):
            yield _entry("RoPE", vars(modeling_rope_utils), "ROPE_INIT_FUNCTIONS", key)
    for cache in _CACHES:
        yield class_graph(cache, ("update",))
