"""A stand-in for CUDA graphs on a CPU: it records a step's launches, and replays them without any op's Python."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from fastdecode import native
from fastdecode.engine.graphs import selfcheck
from fastdecode.ops.registry import observing


class TorchOps(TorchDispatchMode):
    """Passes each call of one of torch's own ops to `note`, those within our ops too. Views don't count."""

    def __init__(self, note: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # `to`, `reshape` and `contiguous` are declared as views, and may copy.
        views = op.is_view and all(torch._C._is_alias_of(each, args[0]) for each in tree_leaves(result))
        if op.namespace != "fastdecode" and not views and "empty" not in op.__name__:
            self._note(op, args, kwargs or {}, result)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        def inside(op: Callable[..., Any], arguments: dict[str, Any], mutated: object) -> Any:
            with self:
                return op(**arguments)

        with self, observing(inside):
            yield


def _again(op: Any, args: Any, kwargs: Any, recorded: Any) -> None:
    results = zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True)
    for old, new in reversed(list(results)):  # a collective's last result is its `Work`
        if isinstance(old, torch.Tensor):
            old.copy_(new)
        elif op.namespace == "c10d":
            new.wait()


def _record(function: Callable[[], Any]) -> tuple[list[Callable[[], object]], Any]:
    nodes: list[Callable[[], object]] = []
    run, call, thread = InterpretedFunction.run, native.call, threading.current_thread()

    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        nodes.append(partial(run, kernel, *arguments, **options))

    def call_native(name: str, result: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if threading.current_thread() is not thread:
            return call(name, result, *arguments, **options)
        nodes.append(partial(call, name, result, *arguments, **options))
        return result

    recording = TorchOps(lambda *op: nodes.append(partial(_again, *op)))
    with (
        mock.patch.object(InterpretedFunction, "run", launch),
        mock.patch.object(native, "call", call_native),
        recording.watching(),
    ):
        return nodes, function()


def _backend(traced: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
    """A compile backend that acts like torch's graph manager: warm up, record for each set of addresses, replay."""
    graphs: dict[tuple[int, ...], Any] = {}

    def call(*inputs: torch.Tensor) -> Any:
        if not graphs or torch._inductor.config.triton.force_cudagraphs_warmup:
            graphs[()] = None
            return traced(*inputs)
        addresses = tuple(tensor.data_ptr() for tensor in inputs)
        if addresses not in graphs:
            graphs[addresses] = _record(partial(traced, *inputs))
        nodes, result = graphs[addresses]
        for node in nodes:
            node()
        return result

    return call


@contextmanager
def stand_in_graphs() -> Iterator[None]:
    """In the block, compiled steps get such graphs, and the engine demands proof of them as it does on a GPU."""
    real = torch.compile

    def compile(function: Callable[..., Any], *, mode: str, **options: Any) -> Any:
        assert mode == "reduce-overhead"
        return real(function, backend=_backend, **options)

    with mock.patch.object(torch, "compile", compile), mock.patch.object(selfcheck, "expects_graph", lambda _: True):
        yield
