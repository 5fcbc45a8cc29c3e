"""Registers ops with torch, and chooses the backend that runs them."""

import functools
import importlib
import importlib.util
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

from fastdecode.native import library
from fastdecode.ops.checks import none_check
from fastdecode.ops.schema import Schema

BACKENDS = ("auto", "triton", "native", "reference")

Function = TypeVar("Function", bound=Callable[..., object])
Observer = Callable[[Callable[..., Any], dict[str, Any], Sequence[str]], Any]

_namespace = torch.library.Library("fastdecode", "DEF")


class _Calls(threading.local):
    count = 0
    observer: Observer | None = None


_calls = _Calls()


def calls_so_far() -> int:
    """How often this thread has run an op's Python. Replaying a graph runs none."""
    return _calls.count


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """In the block, this thread's op calls go to observer(op, its arguments by name, the names that it mutates)."""
    _calls.observer = observer
    try:
        yield
    finally:
        _calls.observer = None


def on_card_of(arguments: Sequence[object]) -> AbstractContextManager[object]:
    """Triton launches on the current card, wherever the tensors are."""
    first = next((each for each in arguments if isinstance(each, torch.Tensor)), None)
    elsewhere = first is not None and first.is_cuda and first.device.index != torch.cuda.current_device()
    return torch.cuda.device(first.device) if first is not None and elsewhere else nullcontext()


def register(*, fake: Callable[..., object], mutates: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Make a function the op `fastdecode::<name>`, opaque to torch.compile. `fake` allocates its result.

    `fake` gets, by name, those of the op's arguments that it has parameters for.
    `triton_op` would not do: it copies mutated state, widens floats to fp64, and can't be compiled on a CPU.
    """

    def decorate(function: Function) -> Function:
        schema = Schema(function)
        refuse_none = none_check(schema.prototype)
        allocate = _by_name(fake, schema)

        def run(*arguments: object, **keywords: object) -> object:
            refuse_none(arguments)
            _calls.count += 1
            named = schema.from_dispatcher(arguments, keywords)
            with on_card_of(arguments):
                return function(**named) if _calls.observer is None else _calls.observer(function, named, mutates)

        name = function.__name__
        _namespace.define(name + torch.library.infer_schema(schema.prototype, mutates_args=mutates))
        _namespace.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdecode::{name}", allocate, lib=_namespace)
        op = getattr(torch.ops.fastdecode, name).default

        @functools.wraps(function)
        def call(**named: object) -> object:
            return op(**schema.to_dispatcher(named))

        return cast(Function, call if schema.keyword_only else op)

    return decorate


def _by_name(fake: Callable[..., object], schema: Schema) -> Callable[..., object]:
    """`fake` as the dispatcher calls it."""
    wanted = [name for name in inspect.signature(fake).parameters if name in schema.parameters]

    def allocate(*arguments: Any, **keywords: object) -> object:
        if fake is like_first:
            return like_first(arguments[0])
        named = schema.from_dispatcher(arguments, keywords)
        return fake(**{name: named[name] for name in wanted})

    return allocate


def like_first(first: torch.Tensor) -> torch.Tensor:
    """A fake for any op: a contiguous result with the shape and dtype of its first argument, whatever its name."""
    return first.new_empty(first.shape)


@functools.cache
def triton_kernels(name: str) -> ModuleType:
    """Import `kernels/<name>.py` on first use, so that the package works without triton."""
    return importlib.import_module(f"fastdecode.kernels.{name}")


def why_unavailable(backend: str, device: torch.device) -> str | None:
    """What keeps `backend` from running on `device`, or None if it can."""
    if backend == "native":
        return library.why_missing() if device.type == "cpu" else f"it runs on CPUs, and the tensors are on {device}"
    if backend == "triton":
        if importlib.util.find_spec("triton") is None:
            return "triton is not installed"
        if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"it needs a GPU (or TRITON_INTERPRET=1 on a CPU), and the tensors are on {device}"
    return None


def fastest_backend(device: torch.device) -> str:
    return "native" if device.type == "cpu" else "triton"


def choose_backend(backend: str, device: torch.device) -> str:
    """Resolve "auto", and refuse a named backend that can't run."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")
    if backend == "auto":
        fastest = fastest_backend(device)
        return "reference" if why_unavailable(fastest, device) else fastest
    if reason := why_unavailable(backend, device):
        raise RuntimeError(f"backend {backend!r} is unavailable: {reason}")
    return backend
