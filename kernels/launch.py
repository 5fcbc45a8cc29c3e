"""The one place from which kernels are launched, and their compilation ahead of the first launch."""

import functools
import logging
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import cache, driver

SWITCH = "FASTDECODE_DEPENDENT_LAUNCH"

_logger = logging.getLogger(__name__)


class _Launch(NamedTuple):
    """A launch that `compile_ahead` has collected and not run."""

    kernel: Any
    device: int
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    options: dict[str, object]

    def variant(self) -> tuple[object, ...]:
        """Equal for the launches that share a binary. It also creates the kernel's cache, which threads race to do."""
        *_, bind = self.kernel.device_caches[self.device]
        _, specialisation, options = bind(*self.arguments, **self.options)
        return self.kernel, self.device, repr(specialisation), repr(options)


_collected: ContextVar[dict[object, _Launch] | None] = ContextVar("collected_launches", default=None)
# When two threads compile one kernel, the later binary replaces the earlier in Triton's cache. From 3.8 on, Triton
# unloads a binary that nothing refers to, even if a CUDA graph launches it.
_launched: set[object] = set()
_plain: ContextVar[bool] = ContextVar("plain_launches", default=False)
_constant_weights: ContextVar[bool] = ContextVar("constant_weights", default=False)


@functools.cache
def _why_plain_on(device: int) -> str | None:
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    target = driver.active.get_current_target()
    if target.backend != "cuda" or target.arch < 90:
        return "dependent launch needs an NVIDIA GPU of sm_90 or later"
    return None


def why_plain() -> str | None:
    """What rules dependent launch out on the current device, or None if it is used."""
    if triton.knobs.runtime.interpret:
        return "the kernels run in Triton's interpreter"
    return _why_plain_on(driver.active.get_current_device())


@contextmanager
def plain() -> Iterator[None]:
    """In the block, this thread's launches are not dependent. A profiler then doesn't count a kernel's wait."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


@contextmanager
def constant_weights() -> Iterator[None]:
    """Promise that no kernel in the block writes a weight, as a step that calls no module can.

    A projection may then load its first weights before its wait, which hides more time than a prefetch does.
    """
    token = _constant_weights.set(True)
    try:
        yield
    finally:
        _constant_weights.reset(token)


def weights_are_constant() -> bool:
    """Only while a graph is recorded, since a replay starts after all earlier work has finished."""
    return _constant_weights.get() and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def launch(kernel: Any, grid: tuple[int, ...], early: bool = True) -> Callable[..., None]:
    """`kernel[grid]`, with the options that every launch gets.

    Where the device allows it, a kernel that declares DEPENDENT may start before the one before it ends. It does
    nothing but prefetch weights until `common.wait_for_inputs` returns, which is when the kernel before it has finished
    and its writes are visible. That one either waited in the same way or was launched plainly, so every earlier kernel
    has finished too. Memory is therefore read and written in the same order as without this, even where the allocator
    reuses a buffer. All other kernels, and cuBLAS, are launched as usual.

    Without `early` the kernel starts as usual too. Early programs go to the multiprocessors that are free first, so a
    few long ones would share some multiprocessors and leave the others idle.
    """

    def run(*arguments: object, **options: object) -> None:
        options["enable_fp_fusion"] = True  # Triton 3.10 turns it off by default
        if "DEPENDENT" in kernel.arg_names and not _plain.get() and why_plain() is None:
            options.update(DEPENDENT=True, launch_pdl=early)
        calls = _collected.get()
        if calls is None:
            _launched.add(kernel[grid](*arguments, **options))
        else:
            call = _Launch(kernel, driver.active.get_current_device(), grid, arguments, options)
            calls.setdefault(call.variant(), call)  # the tensors of a repeated launch can be freed

    return run


def _prepare(call: _Launch) -> None:
    """Compile a kernel, build its launcher and load it."""
    try:
        # A new thread starts on device 0. If it has no CUDA context, Triton's loader takes the device's primary one.
        driver.active.set_current_device(call.device)
        compiled = call.kernel.warmup(*call.arguments, grid=call.grid, **call.options)
        compiled[call.grid]  # loads it, and returns a function that would launch it
    except Exception:  # compilers and drivers raise many types
        _logger.info("%s could not be compiled ahead of its launch", call.kernel.__name__, exc_info=True)


def _prepare_all(waiting: deque[_Launch]) -> None:
    """Prepare the calls on a thread for each core.

    Triton's AsyncCompileMode neither builds launchers nor recovers from an error on 3.6, and a ThreadPoolExecutor takes
    no work once the main thread has returned.
    """

    def work() -> None:
        with suppress(IndexError):
            while True:
                _prepare(waiting.popleft())

    count = min(len(waiting), len(os.sched_getaffinity(0)))
    threads = [threading.Thread(target=work, name="fastdecode-compile") for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()  # after Ctrl-C, only the compilations that have begun are finished


def compile_ahead(function: Callable[[], object]) -> None:
    """Compile and load, in parallel, the kernels that `function` launches. In the interpreter, do nothing.

    `function` is called once, with this thread's launches left out. Its torch ops do run, on whatever the kernels'
    results happen to hold, so it must not tune, or index by those results. Each kernel is loaded on the device that is
    current at its launch. One that fails is tried again by its real launch, which raises the error.
    """
    if triton.knobs.runtime.interpret:
        return
    calls: dict[object, _Launch] = {}
    token = _collected.set(calls)
    try:
        function()
    finally:
        _collected.reset(token)
    if not calls:
        return
    cache.triton_key()  # Triton hashes its own files once, which every thread would begin to do
    with warnings.catch_warnings():  # Triton 3.6 saves and restores the filters, which threads do out of order
        _prepare_all(deque(calls.values()))
