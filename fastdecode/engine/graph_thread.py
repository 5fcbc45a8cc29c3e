"""Torch's graphs belong to the thread that recorded them, so one thread records and replays for all callers."""

import functools
import importlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from fastdecode.engine.modes import plain_modes

_latest_streams: dict[torch.device, torch.cuda.Stream] = {}


def _give_this_thread_graphs(local: Any) -> None:
    if not hasattr(local, "tree_manager_containers"):
        local.tree_manager_containers = {}
        local.tree_manager_locks = defaultdict(threading.Lock)


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    """Torch 2.11 sets graphs up only for the thread that imports them. That must be the caller's, and not ours."""
    local = importlib.import_module("torch._inductor.cudagraph_trees").local
    return ThreadPoolExecutor(1, "fastdecode", initializer=_give_this_thread_graphs, initargs=(local,))


def prepare() -> None:
    """Call this on the user's thread, if a thread of ours may be the first to `run`."""
    _executor(os.getpid())


def _current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def _switch_to(stream: torch.cuda.Stream, device: torch.device) -> None:
    """All graphs of a device share their scratch memory, so a replay must wait for those on another stream."""
    latest = _latest_streams.get(device, stream)
    if latest != stream:
        stream.wait_stream(latest)
    _latest_streams[device] = stream
    torch.cuda.set_stream(stream)


def run(function: Callable[[], None], device: torch.device) -> None:
    """Call `function` on the graph thread, with the caller's stream and number of threads, and wait for it."""
    stream, threads = _current_stream(device), torch.get_num_threads()

    def as_the_caller() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with plain_modes(device):
            if stream is not None:
                _switch_to(stream, device)
            function()

    future = _executor(os.getpid()).submit(as_the_caller)
    try:
        future.result()
    finally:
        wait([future])  # after Ctrl-C, the state must be at rest before anyone restores or reuses it
