"""The ways to capture a function of fixed buffers without compiling it. Each gives something to call for its result."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fastdecode.native.tape import Tape

Result = TypeVar("Result")

# Runs one step, and returns logits that the next step may overwrite.
Replay = Callable[[], Tensor]


class Taped(Generic[Result]):
    """The function's native calls. Recording them runs nothing."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self.tape = Tape()
        self._function = function  # which keeps alive what the tape points to
        with self.tape.recording():
            self.result = function()

    def __call__(self) -> Result:
        self.tape.replay()
        return self.result


class Graphed(Generic[Result]):
    """A CUDA graph of the eager function, for when compiling has failed. Capturing it runs the function once."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._function = function
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()  # kernels compile, and cuBLAS sets up, outside the capture
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self.result = function()

    def __call__(self) -> Result:
        self._graph.replay()
        return self.result
