"""The ways to capture a function of fixed buffers without compiling it."""

import threading
from collections.abc import Callable

import torch

from fastdecode.native.tape import Tape

# While any thread records a CUDA graph, torch 2.11's default generator refuses all other threads.
RECORDING = threading.RLock()


class Capture:
    """Calling it runs one step. The step returns nothing, so nothing that anyone reads lives in a graph's memory."""

    method: str
    compiled = True  # False if torch was asked to compile it, and ran the latest call as plain Python
    replayed = False  # the latest call ran none of the ops' Python, which only a CUDA graph can do

    def __call__(self) -> None:
        raise NotImplementedError


class Eager(Capture):
    method = "eager"

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __call__(self) -> None:
        self._function()


class Taped(Capture):
    """The function's native calls. Recording them runs nothing."""

    method = "tape"

    def __init__(self, function: Callable[[], object]) -> None:
        self.tape = Tape()
        self._function = function  # which keeps alive what the tape points to
        with self.tape.recording():
            function()

    def __call__(self) -> None:
        self.tape.replay()


class Graphed(Capture):
    """A CUDA graph of the eager function, for when compiling has failed. Like torch's, its first call warms up."""

    method = "torch.cuda.graph"

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._stream: torch.cuda.Stream | None = None
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        if self._stream is None:
            self._stream = torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._function()  # cuBLAS sets a stream up on its first use, which a graph can't hold
            torch.cuda.current_stream().wait_stream(self._stream)
            # Torch frees cuBLAS's workspaces whenever it compiles a graph, so this one's must lie in its own memory.
            torch._C._cuda_clearCublasWorkspaces()
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._function()
            torch._C._cuda_clearCublasWorkspaces()
        else:
            self._graph.replay()
            self.replayed = True
