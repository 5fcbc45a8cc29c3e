"""Registers ops with torch, and chooses the backend that runs them."""

import functools
import importlib
import importlib.util
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

from fastdecode.native import library
from fastdecode.ops.checks import none_check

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


def register(*, fake: Callable[..., object], mutates: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Make a function the op `fastdecode::<name>`, opaque to torch.compile. `fake` allocates its result.

    `triton_op` would not do: it copies mutated state, widens floats to fp64, and can't be compiled on a CPU.
    """

    def decorate(function: Function) -> Function:
        refuse_none = none_check(function)

        def call(*arguments: object, **keywords: object) -> object:
            refuse_none(arguments)
            _calls.count += 1
            if _calls.observer is None:
                return function(*arguments, **keywords)
            named = inspect.signature(function).bind(*arguments, **keywords).arguments
            return _calls.observer(function, named, mutates)

        name = function.__name__
        _namespace.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _namespace.impl(name, call, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdecode::{name}", fake, lib=_namespace)
        return cast(Function, getattr(torch.ops.fastdecode, name).default)

    return decorate


def like_first(x: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    """A contiguous result with the shape and dtype of an op's first argument."""
    return x.new_empty(x.shape)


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
