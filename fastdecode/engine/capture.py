"""The ways to capture a step without compiling it."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import Buffers
from fastdecode.engine.step import step
from fastdecode.native.tape import Tape

# Runs one step, and returns logits that the next step may overwrite.
Replay = Callable[[], Tensor]


def eager_step(decoder: Decoder, buffers: Buffers, now: Pass, sampled: bool) -> Replay:
    return lambda: step(decoder, buffers, now, sampled)


class TapedStep:
    """The step's native calls. Recording them runs nothing."""

    def __init__(self, decoder: Decoder, buffers: Buffers, now: Pass, sampled: bool) -> None:
        self.tape = Tape()
        self._pointed_to = (decoder, buffers)
        with self.tape.recording():
            self._logits = step(decoder, buffers, now, sampled)

    def __call__(self) -> Tensor:
        self.tape.replay()
        return self._logits


class GraphedStep:
    """A CUDA graph of the eager step, for when compiling has failed. Capturing it runs the step once."""

    def __init__(self, decoder: Decoder, buffers: Buffers, now: Pass, sampled: bool) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._pointed_to = (decoder, buffers)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(decoder, buffers, now, sampled)  # kernels compile, and cuBLAS sets up, outside the capture
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._logits = step(decoder, buffers, now, sampled)

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._logits
