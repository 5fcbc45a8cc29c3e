"""Gives steps their own managers of torch's CUDA graphs, so that any thread can replay them and they can be freed.

Torch keeps one manager for each thread, and frees none of its graphs before the last function that uses it.
"""

import concurrent.futures.process  # noqa: F401  Inductor needs it, and it can't be imported once the main thread ends
import functools
import importlib
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

GRAPH_DEVICES = ("cuda",)

# Held for each compiled call. A call only queues work, so the steps of several streams still overlap on the device.
_CALLING = threading.Lock()
_unused: deque[Callable[[], None]] = deque()  # each frees some graphs


@functools.cache
def import_trees() -> Any:
    """Import torch's graph manager. In torch 2.11, a user's own graphs work only on the thread that does so."""
    return importlib.import_module("torch._inductor.cudagraph_trees")


@functools.cache
def _manager_class(device: torch.device) -> Any:
    """A subclass of torch's graph manager, whose instances all record on one stream.

    Torch hands out 32 streams of each priority in turn, so a stream for each manager would sooner or later be one that
    a user's thread is running on.
    """
    stream = torch.cuda.Stream(device, priority=-1)
    fixed = property(lambda manager: stream, lambda manager, offered: None)
    return type("Manager", (import_trees().CUDAGraphTreeManager,), {"stream": fixed})


def _free_unused() -> None:
    """Free graphs, unless that could spoil a recording. The garbage collector may call this at any moment."""
    while _unused and not torch.cuda.is_current_stream_capturing() and _CALLING.acquire(blocking=False):
        try:
            if _unused:
                _unused.popleft()()
        finally:
            _CALLING.release()


def _free_with(owner: object, free: Callable[[], None]) -> None:
    def discard() -> None:
        _unused.append(free)
        _free_unused()

    weakref.finalize(owner, discard).atexit = False


def _remove(manager: Any, recording: Any) -> None:
    if manager.roots is not None:  # it hasn't been shut down
        manager.roots[recording.wrapped_function.id].remove(recording)
        manager.current_node = recording.graph = None


class GraphPool:
    """A manager, whose graphs share their scratch memory. That memory is freed with this object.

    cuBLAS's workspace is part of it, because torch has cuBLAS allocate a new one within each recording.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._manager: Any = None
        self._thread_state: dict[str, object] = {}
        self._stream: torch.cuda.Stream | None = None  # of the latest call

    def run(self, call: Callable[[], None], step: object) -> None:
        """Make a compiled call on this thread and its stream. A graph that it records is freed with `step`."""
        with _CALLING:
            if self.device.type in GRAPH_DEVICES:
                self._run_with_manager(call, step)
            else:
                call()
        _free_unused()

    def _open(self) -> None:
        index = self.device.index
        container = import_trees().TreeManagerContainer(index)
        container.tree_manager = self._manager = _manager_class(self.device)(index)
        container.add_strong_reference(self)
        self._thread_state = {
            "tree_manager_containers": {index: container},
            "tree_manager_locks": defaultdict(threading.Lock),
        }
        _free_with(self, self._manager.shutdown)

    def _run_with_manager(self, call: Callable[[], None], step: object) -> None:
        stream = torch.cuda.current_stream(self.device.index)
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)  # two graphs must not use the scratch memory at once
        self._stream = stream
        state = vars(import_trees().local)
        users = dict(state)
        try:
            if self._manager is None:
                self._open()
            state.update(self._thread_state)
            latest = self._manager.current_node
            call()
        except BaseException:
            torch.cuda.set_stream(stream)  # after a failed recording, torch leaves the thread on the manager's stream
            raise
        finally:
            state.clear()
            state.update(users)
        if self._manager.in_recording and (node := self._manager.current_node) is not latest:
            _free_with(step, partial(_remove, self._manager, next(node._path_from_root)))


class GraphPools(dict[torch.device, GraphPool]):
    """A pool for each device, made when it is first asked for."""

    def __missing__(self, device: torch.device) -> GraphPool:
        return self.setdefault(device, GraphPool(device))
