"""The step under torch.compile(mode="reduce-overhead", fullgraph=True): on a GPU, one CUDA graph."""

import functools
import os
import threading
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import Buffers, State
from fastdecode.engine import verify
from fastdecode.engine.step import plain_modes, step

MAX_PROGRAMS = 32
MAX_RECORDINGS = 64  # torch stops using graphs for a function once it has recorded 128 sets of addresses


def whole_step(decoder: Decoder, buffers: Buffers, now: Pass, sampled: bool) -> None:
    """It returns nothing, so nothing that anyone reads lives in a graph's memory."""
    buffers.logits.copy_(step(decoder, buffers, now, sampled))


def mark_static(decoder: Decoder, buffers: Buffers, others: Sequence[Tensor] = ()) -> None:
    """Weights and state are inputs of the graph, and these marks keep torch from copying them at each replay."""
    for tensor in (*decoder.weights(), *buffers.tensors(), *others):
        torch._dynamo.mark_static_address(tensor, guard=False)


@contextmanager
def _brief_log_lines() -> Iterator[None]:
    """Inductor describes each op that is new to it for its log, with all that the op's arguments were computed from.

    That text doubles with every layer before the op, so a hybrid whose first attention lies deep would never compile.
    """
    from torch._inductor.exc import OperatorIssue

    original = vars(OperatorIssue)["operator_str"]
    OperatorIssue.operator_str = staticmethod(lambda target, *_: str(target))  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        OperatorIssue.operator_str = original  # type: ignore[method-assign]


class Program:
    """A function compiled for one set of shapes. It serves any weights and state of those shapes."""

    def __init__(self, function: Callable[..., None] = whole_step) -> None:
        self._function = function
        self.recordings = 0
        self._renew()

    def _renew(self) -> None:
        # Dynamo counts recompilations for each code object, so every program has a copy of its own.
        function = types.FunctionType(self._function.__code__.replace(), self._function.__globals__)
        self._compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def __call__(self, *arguments: object) -> None:
        with _brief_log_lines():
            try:
                self._compiled(*arguments)
            except torch._dynamo.exc.FailOnRecompileLimitHit:  # global settings or adapters changed many times
                self._renew()
                self._compiled(*arguments)


class Programs:
    """The compiled code of one model. It outlives a move of the weights."""

    def __init__(self) -> None:
        self._programs: OrderedDict[object, Program] = OrderedDict()
        self.compilations = 0

    def get(self, function: Callable[..., None], key: object) -> Program:
        key = (function, key)
        program = self._programs.pop(key, None)
        if program is None or program.recordings >= MAX_RECORDINGS:
            program = Program(function)
            self.compilations += 1
        program.recordings += 1
        self._programs[key] = program
        if len(self._programs) > MAX_PROGRAMS:
            self._programs.popitem(last=False)
        return program


def _adopt_graph_trees() -> None:
    """Torch 2.11 sets up its graph trees only for the thread that imports them."""
    from torch._inductor.cudagraph_trees import local

    if not hasattr(local, "tree_manager_containers"):
        local.tree_manager_containers = {}
        local.tree_manager_locks = defaultdict(threading.Lock)


@functools.cache
def _graph_thread(process: int) -> ThreadPoolExecutor:
    """Torch's graphs belong to the thread that recorded them, so one thread records and replays for all callers."""
    return ThreadPoolExecutor(1, thread_name_prefix="fastdecode", initializer=_adopt_graph_trees)


def _on_graph_thread(function: Callable[[], None], device: torch.device) -> None:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    threads = torch.get_num_threads()

    def as_the_caller() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with plain_modes(device):
            if stream is not None:
                torch.cuda.set_stream(stream)
            function()

    future = _graph_thread(os.getpid()).submit(as_the_caller)
    try:
        future.result()
    finally:
        wait([future])  # after Ctrl-C, the state must be at rest before anyone restores or reuses it


def skipped_graphs() -> int:
    from torch._dynamo.utils import counters

    return int(counters["inductor"]["cudagraph_skips"])


def compile_step(programs: Programs, decoder: Decoder, state: State, now: Pass, sampled: bool) -> Callable[[], Tensor]:
    """The first call compiles, if no program fits; on a GPU the second records the graph, and later ones replay it."""
    buffers, device = state.buffers, state.layout.device
    mark_static(decoder, buffers)
    program = programs.get(
        whole_step, (decoder.signature(addresses=False), state.batch, state.capacity, now.backend, sampled)
    )

    def replay() -> Tensor:
        _on_graph_thread(lambda: program(decoder, buffers, now, sampled), device)
        return buffers.logits

    return replay


def compile_verifier(
    programs: Programs, decoder: Decoder, state: State, drafts: verify.DraftBuffers, now: Pass, sampled: bool
) -> verify.Verifier:
    buffers, device = state.buffers, state.layout.device
    results = [torch.zeros_like(like) for like in verify.trial(decoder, buffers, drafts, now, sampled)]
    mark_static(decoder, buffers, [*drafts.tensors(), *results])
    key = (decoder.signature(addresses=False), drafts.tokens.shape, state.capacity, now.backend)
    trial, commit = programs.get(verify.trial_into, (key, sampled)), programs.get(verify.commit, key)
    return verify.Verifier(
        drafts,
        lambda: _on_graph_thread(lambda: trial(decoder, buffers, drafts, now, sampled, results), device),
        lambda: _on_graph_thread(lambda: commit(decoder, buffers, drafts, now, results), device),
        results,
    )
