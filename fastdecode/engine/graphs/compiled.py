"""The step under torch.compile(mode="reduce-overhead", fullgraph=True), which on a GPU records it as one CUDA graph."""

import functools
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from fastdecode.engine.graphs.capture import Capture
from fastdecode.engine.graphs.pools import GraphPool, GraphPools
from fastdecode.ops.modes import without_python_modes
from fastdecode.ops.registry import calls_so_far, register

MAX_PROGRAMS = 32
MAX_RECORDINGS = 64  # torch stops using graphs for a function once it has recorded 128 sets of addresses

_running: list[Callable[[], object]] = []  # what `run_step` calls. `GraphPool.run` allows one call at a time.


@register(mutates=("anchor",))
def run_step(anchor: Tensor) -> None:
    """A whole step, as one op. Torch keeps an op that mutates something, and takes the graph's device from it."""
    _running[-1]()


def _call_op(anchor: Tensor) -> bool:
    run_step(anchor)
    return torch.compiler.is_dynamo_compiling()


def _call_traced(function: Callable[..., None], *arguments: object) -> bool:
    function(*arguments)
    return torch.compiler.is_dynamo_compiling()


def _free(function: types.FunctionType) -> None:
    torch._dynamo.reset_code(function.__code__)
    function.__globals__.update(dict.fromkeys(function.__globals__))  # Dynamo deletes some of the names later


def _compile(function: Callable[..., bool], owner: object) -> Callable[..., bool]:
    """Compile a copy of the function. Torch keeps compiled code with a code object, so each owner needs its own."""
    own = types.FunctionType(function.__code__.replace(), dict(function.__globals__))
    weakref.finalize(owner, _free, own).atexit = False
    return torch.compile(own, mode="reduce-overhead", fullgraph=True, dynamic=False)


def mark_static(tensors: Sequence[Tensor]) -> None:
    """Keep torch from copying these inputs of a graph at each replay."""
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor, guard=False)


class _Compiled(Capture):
    def __init__(self, pool: GraphPool) -> None:
        self._pool = pool

    def __call__(self) -> None:
        with without_python_modes():
            self._pool.run(self._run_and_observe, self)

    def _run_and_observe(self) -> None:
        before = calls_so_far()
        self.compiled = self.run_here()
        self.replayed = calls_so_far() == before

    def run_here(self) -> bool:
        """Make the compiled call. Returns whether torch ran it as compiled code."""
        raise NotImplementedError


class Opaque(_Compiled):
    """A step that torch sees as a single op, so that compiling takes the same time for any model.

    It can't see the step's addresses either, so the compiled code belongs to this one function and its buffers.
    """

    method = "torch.compile"

    def __init__(self, function: Callable[[], object], pool: GraphPool) -> None:
        super().__init__(pool)
        self._function = function
        self._anchor = torch.zeros(4, device=pool.device)
        self._is_new = True
        mark_static([self._anchor])
        self._program = _compile(_call_op, self)

    def run_here(self) -> bool:
        _running.append(self._function)
        try:
            # The op has no kernel to compile, yet Inductor would start a worker process for each core.
            with torch._inductor.config.patch(compile_threads=1) if self._is_new else nullcontext():
                return self._program(self._anchor)
        finally:
            self._is_new = False
            _running.pop()


@contextmanager
def _brief_log_lines() -> Iterator[None]:
    """Before torch 2.13, Inductor describes each new op for its log, with all that its arguments were computed from.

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
    """A step traced for one set of shapes. It serves any weights and state of those shapes."""

    def __init__(self) -> None:
        self.recordings = 0
        self._compiled = _compile(_call_traced, self)

    def __call__(self, step: functools.partial[None]) -> bool:
        with _brief_log_lines() if torch.__version__ < "2.13" else nullcontext():
            try:
                return self._compiled(step.func, *step.args)
            except torch._dynamo.exc.FailOnRecompileLimitHit:  # global settings or adapters changed many times
                self._compiled = _compile(_call_traced, self)
                return self._compiled(step.func, *step.args)


class Traced(_Compiled):
    """A step of which torch traces every layer. One that calls modules needs that, for the guards on their Python."""

    method = "torch.compile, traced"

    def __init__(self, program: Program, step: functools.partial[None], pool: GraphPool) -> None:
        super().__init__(pool)
        self._program, self._step = program, step

    def run_here(self) -> bool:
        return self._program(self._step)


class Programs:
    """The traced code of one model. It outlives a move of the weights."""

    def __init__(self) -> None:
        self._programs: OrderedDict[object, Program] = OrderedDict()
        self._pools = GraphPools()  # compiled code keeps its first manager, whichever store it then serves
        self.compilations = 0

    def opaque(self, function: Callable[[], object], pool: GraphPool) -> Opaque:
        self.compilations += 1
        return Opaque(function, pool)

    def traced(self, step: functools.partial[None], shapes: object, device: torch.device) -> Traced:
        """Capture a step by tracing it. All tensors among its arguments must have been marked static."""
        key = (step.func, shapes)
        program = self._programs.pop(key, None)
        if program is None or program.recordings >= MAX_RECORDINGS:
            program = Program()
            self.compilations += 1
        program.recordings += 1
        self._programs[key] = program
        if len(self._programs) > MAX_PROGRAMS:
            self._programs.popitem(last=False)
        return Traced(program, step, self._pools[device])
