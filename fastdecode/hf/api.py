"""`patch`, `unpatch`, `warmup` and `explain`."""

import types
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from fastdecode import families
from fastdecode.blocks.rank_modules import GROUP
from fastdecode.checkpoints import stock_loaded
from fastdecode.checkpoints.narrowing import is_narrowed, refuse
from fastdecode.engine.graphs.shape import MOST_TOKENS, Shape
from fastdecode.engine.options import Options
from fastdecode.engine.row import Row
from fastdecode.engine.scheduler import Scheduler
from fastdecode.errors import Obstacle, Unsupported
from fastdecode.guard import nnsight, shards, trl
from fastdecode.hf import drafts, inputs
from fastdecode.hf.description import check_description
from fastdecode.hf.explain import Explanation, describe
from fastdecode.hf.runtime import ATTRIBUTE, STOCK, Runtime, Use, inner_model, on_all_ranks, runtime_of
from fastdecode.hf.saving import choose_class, mark_quantised, unmarked_class
from fastdecode.hf.subclass import patched_class
from fastdecode.ops.modes import plain_modes
from fastdecode.ops.registry import BACKENDS, choose_backend

Model = TypeVar("Model")

WARM_LENGTH = 1024
WARM_PROMPT = 24


def _stock_class(model: Any) -> type | None:
    return vars(type(model)).get(STOCK)


def _held_model(model: Any) -> Any:
    """The transformers model itself, also inside a module that holds just one and passes `generate` on to it."""
    inner = inner_model(nnsight.wrapped_model(model))
    if hasattr(type(inner), "_sample") or not (isinstance(inner, torch.nn.Module) and hasattr(inner, "generate")):
        return inner
    held = {name: _held_model(child) for name, child in inner.named_children()}
    found = {name: each for name, each in held.items() if hasattr(type(each), "_sample")}
    if len(found) > 1:
        raise Unsupported(
            f"fastdecode: this {type(inner).__name__} holds several models ({', '.join(found)}). Pass the one that "
            "generates."
        )
    return next(iter(found.values()), inner)


def _set_class(model: Any, cls: Any) -> None:
    """Change the model's class, and bind again the methods that were stored on the instance."""
    old, own = type(model), vars(model)
    model.__class__ = cls
    for attribute, method in (("_old_forward", "forward"), ("forward", "forward"), ("generate", "generate")):
        if getattr(own.get(attribute), "__func__", None) is getattr(old, method):
            own[attribute] = types.MethodType(getattr(cls, method), model)
    for attribute in ("forward", "_old_forward"):
        trl.rebind(model, own.get(attribute), old.forward, cls.forward)
    nnsight.rebind(model, old.forward, cls.forward)


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"fastdecode: {name} must be a positive integer, got {value!r}")


def _take_over_checkpoint(model: Any) -> None:
    """Serve what stock has left packed of a quantised checkpoint, or refuse what it has loaded wrongly."""
    families.check_model_type(getattr(getattr(model, "config", None), "model_type", None), type(model).__name__)
    with plain_modes(torch.device("cpu")):
        stock_loaded.check_weights(model)
        if packed := stock_loaded.packed_modules(model):
            stock_loaded.take_over(model, packed)
            mark_quantised(model)


def _check_reader(model: Any) -> None:
    """Refuse a wrong description. A new model is in train() mode, whose dropout is for each call to judge."""
    try:
        families.read(model)
        check_description(model, in_eval_mode=True)
    except Obstacle as obstacle:
        raise Unsupported(f"fastdecode: can't patch this model, because {obstacle}") from obstacle


def patch(
    model: Model,
    *,
    backend: str = "auto",
    compile: bool | None = None,
    max_length: int | None = None,
    strict: bool = False,
    prefix_cache_bytes: int | None = None,
) -> Model:
    """Make `model.generate` run on fastdecode's kernels, and return the model. No weight is copied.

    backend: "triton", "native" (C++, for CPUs), "reference" (plain torch) or "auto".
    compile: capture the step with torch.compile. None means yes on a GPU and no on a CPU.
    max_length: pin the cache to this many tokens a row. Without it the cache grows in buckets, with the text.
    strict: raise where a call would otherwise fall back to slower code with a warning.
    prefix_cache_bytes: keep this much of earlier texts' states, so that a prompt's known beginning isn't read again.

    Only this instance changes. Patching again replaces the options. An unsupported model raises a ValueError.
    """
    inner = _held_model(model)
    if backend not in BACKENDS:
        raise ValueError(f"fastdecode: backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")
    if compile not in (None, True, False):
        raise ValueError(f"fastdecode: compile must be True, False or None, got {compile!r}")
    if max_length is not None:
        _check_count("max_length", max_length)
    if prefix_cache_bytes not in (None, 0):
        _check_count("prefix_cache_bytes", prefix_cache_bytes)
    if _stock_class(inner) is None:
        _take_over_checkpoint(inner)
        if group := shards.group_of(inner):
            vars(inner)[GROUP] = group
    with suppress(Obstacle):  # it may be gone by the first call, which warns if it isn't
        choose_backend(backend, families.read(inner).layout().device)
    if families.described_modules(inner):
        _check_reader(inner)
    options = Options(backend, compile, max_length, bool(strict), prefix_cache_bytes or 0)
    if _stock_class(inner) is None:
        _set_class(inner, patched_class(unmarked_class(inner)))
    if ATTRIBUTE not in vars(inner) or runtime_of(inner).options != options:
        vars(inner)[ATTRIBUTE] = Runtime(options)
    return model


def unpatch(model: Model) -> Model:
    """Put `model` back on stock code, free its caches and captured steps, and return it."""
    inner = _held_model(model)
    if is_narrowed(inner):
        refuse("be unpatched")
    if stock := _stock_class(inner):
        _set_class(inner, stock)
        choose_class(inner)
        vars(inner).pop(ATTRIBUTE, None)
    return model


@on_all_ranks
def warmup(model: Model, batch_sizes: Sequence[int] = (1,), max_length: int | None = None) -> Model:
    """Allocate, tune and capture now, greedy and sampled, what calls of these batch sizes need. Returns the model.

    Later texts of up to `max_length` tokens then capture nothing. The default is patch's `max_length`, or 1,024.
    It covers the drafts that the model's generation config asks for.
    """
    inner = _held_model(model)
    if _stock_class(inner) is None:
        raise ValueError("fastdecode: warmup needs a patched model: call fastdecode.patch(model) first")
    runtime = runtime_of(inner)
    sizes = [batch_sizes] if isinstance(batch_sizes, int) else list(batch_sizes)
    length = (runtime.options.max_length or WARM_LENGTH) if max_length is None else max_length
    _check_count("max_length", length)
    inputs.check_length(length, runtime.options.max_length)
    for batch in sizes:
        _check_count("each batch size", batch)
    try:
        runner = runtime.runner_for(inner, Use.FORWARD)
    except Obstacle as obstacle:
        runtime.report.fall_back(str(obstacle))
        return model
    drafter = None
    if (asked := drafts.asked_for(inner, inner.generation_config)) and (drafting := asked.runner(inner, runner, {})):
        runner, drafter = drafting, asked.drafter(drafting, length)
    for batch in tqdm(sizes, "fastdecode: warming up", disable=None if runner.capturer.compiles else True, leave=False):
        store = runner.pool.take(batch, length)
        rows = [Row(slot, [0] * min(WARM_PROMPT, length), budget=1) for slot in range(batch)]
        Scheduler(runner, store, rows).finish()
        with plain_modes(runner.layout.device):
            runner.tune(store, batch)
            longest = drafter.longest(runner.padded_rows(store, batch)) if drafter else 0
            runner.capture_steps(store, batch, longest)
            runner.capture_prefills(store, batch)
            for tokens in range(min(length, MOST_TOKENS) + 1):  # a prompt's length decides which kernels read it
                runner.capturer.checked(Shape(batch, tokens, capacity=store.capacity))
        runner.pool.warmed.add(store)
        runner.pool.give_back(store)
    return model


def clear_prefix_cache(model: Model) -> Model:
    """Drop the snapshots that `prefix_cache_bytes` keeps, after a change that can't be seen. Returns the model."""
    inner = _held_model(model)
    if _stock_class(inner):
        runtime_of(inner).clear_prefixes()
    return model


def explain(model: Any) -> Explanation:
    """A printable report: the backend, the captured steps, the memory held, and each fallback with its cause."""
    inner = _held_model(model)
    return describe(inner, runtime_of(inner) if _stock_class(inner) else None)
