"""Turns functions into ops, and chooses the backend that runs them."""

import functools
import importlib
import importlib.util
import inspect
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from fastdecode.native import library
from fastdecode.ops import schema
from fastdecode.quantization.weight import Weight

BACKENDS = ("auto", "triton", "native", "reference")

Function = TypeVar("Function", bound=Callable[..., object])
Fields = ParamSpec("Fields")
Call = TypeVar("Call")
Result = TypeVar("Result")
Observer = Callable[[Callable[..., Any], dict[str, Any], Sequence[str]], Any]

_SCALARS: dict[object, Callable[[Any], object]] = {float: float, int: operator.index, bool: bool}
_HOLDS_TENSORS = (Tensor, Tensor | None, Sequence[Tensor], Sequence[Tensor | None], *schema.WEIGHTS)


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


def takes(kind: Callable[Fields, Call]) -> Callable[[Callable[[Call], Result]], Callable[Fields, Result]]:
    """Let a function of one dataclass be called with the fields of that dataclass."""

    def decorate(function: Callable[[Call], Result]) -> Callable[Fields, Result]:
        @functools.wraps(function)
        def with_fields(*arguments: Fields.args, **keywords: Fields.kwargs) -> Result:
            return function(kind(*arguments, **keywords))

        result = inspect.signature(function).return_annotation
        with_fields.__signature__ = inspect.signature(kind).replace(return_annotation=result)  # type: ignore[attr-defined]
        return with_fields

    return decorate


def register(
    *, fake: Callable[..., object] = lambda: None, mutates: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Make a function an op. It is called directly, unless torch is tracing, which sees it as one opaque node.

    `fake` allocates the result for a trace. It gets those of the op's arguments that it has parameters for.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        count = len(parameters)
        positional = tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        scalars = {each.name: _SCALARS[each.annotation] for each in parameters if each.annotation in _SCALARS}
        holders = [each.name for each in parameters if each.annotation in _HOLDS_TENSORS]
        required = [each.name for each in parameters if each.annotation is Tensor]

        def run(named: dict[str, Any]) -> object:
            for name in required:
                if named[name] is None:  # a kernel would get a null pointer
                    raise TypeError(f"{function.__name__}: {name} must be a tensor, got None")
            _calls.count += 1
            first = named[required[0]] if required else next(iter(named[holders[0]]), None)
            with _on_device_of(first):
                return function(**named) if _calls.observer is None else _calls.observer(function, named, mutates)

        dispatch = schema.define(function, run, fake, mutates)

        @functools.wraps(function)
        def call(*arguments: object, **keywords: object) -> object:
            named = {**defaults, **dict(zip(positional, arguments, strict=False)), **keywords}
            if len(arguments) > len(positional) or len(named) != count:
                signature.bind(*arguments, **keywords)  # raises Python's own TypeError
            if is_tracing() or not _are_plain([named[name] for name in holders]):
                return dispatch(named)
            for name, convert in scalars.items():  # as the dispatcher would: Triton compiles anew for each type
                named[name] = convert(named[name])
            return run(named)

        return cast(Function, call)

    return decorate


def _on_device_of(tensor: Tensor | None) -> AbstractContextManager[object]:
    """Make the tensor's GPU the current one. Triton launches there, wherever the tensors are."""
    if tensor is not None and tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return nullcontext()


def is_tracing() -> bool:
    """Whether torch.compile, torch.export or a dispatch mode needs to see this thread's calls.

    `torch.compiler.is_compiling` would not do: it is also true while any other thread compiles.
    """
    return torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _are_plain(values: Sequence[Any]) -> bool:
    """Whether a kernel can read each tensor at its address. The dispatcher resolves subclasses and negated views."""
    for value in values:
        if value is None:
            continue
        if type(value) is Tensor:
            if value.is_meta or value.is_neg():
                return False
        elif isinstance(value, (Weight, list, tuple)):
            if not _are_plain(value.tensors if isinstance(value, Weight) else value):
                return False
        else:
            return False
    return True


def like_x(x: Tensor) -> Tensor:
    """The `fake` of an op whose result is contiguous, and has the shape and dtype of its argument `x`."""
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
