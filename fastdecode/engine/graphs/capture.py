"""The ways to capture a function of fixed buffers without compiling it."""

import threading
from collections.abc import Callable

from fastdecode.native.tape import Tape

# While any thread records a CUDA graph, no other may wait for the whole device or, in torch 2.11, draw random numbers.
RECORDING = threading.RLock()


class Capture:
    """One step, ready to be called. It returns nothing, so nothing that anyone reads lives in a graph's memory."""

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
    """A step as a tape of its native calls. Recording them runs nothing."""

    method = "tape"

    def __init__(self, function: Callable[[], object]) -> None:
        self.tape = Tape()
        with self.tape.recording():
            function()

    def __call__(self) -> None:
        self.tape.replay()
