"""Runs `compile_ahead` on a driver that only keeps records, and prints them as JSON. It needs a process of its own."""

import json
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import triton
import triton.language as tl

from fastdecode.kernels.launch import compile_ahead, launch
from tests.rehearsal.compiler import Driver

WAIT = 60  # seconds, reached only in a failure


@triton.jit(do_not_specialize=["value"])
def fill(out, value, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), value)


class Recorder(Driver):
    """A stand-in driver. As in CUDA, each thread's current device starts as 0. A kernel is known by its SIZE."""

    def __init__(self):
        super().__init__("sm_90")
        self.utils, self.local, self.compile = self, threading.local(), triton.compiler.compile
        self.events, self.while_compiling, self.while_building = [], lambda: None, lambda: None

    def get_current_device(self):
        return getattr(self.local, "device", 0)

    def set_current_device(self, device):
        self.local.device = device

    def get_device_properties(self, device):
        return {"max_shared_mem": 1 << 16}

    def recorded_compile(self, source, **options):
        self.events.append(("compiled", source.constants[2,]))
        self.while_compiling()
        return self.compile(source, **options)

    def launcher_cls(self, source, metadata):
        self.events.append(("built", source.constants[2,]))
        self.while_building()
        return lambda *_: self.events.append(("launched", source.constants[2,]))

    def load_binary(self, name, binary, shared, device):
        self.events.append(("loaded on", device))
        return 1, 1, 0, 0, 1024

    def unload_module(self, module):
        self.events.append(("unloaded", module))

    def drain(self):
        events, self.events = self.events, []
        return {kind: sorted(value for other, value in events if other == kind) for kind, _ in events}


def fills(*sizes):
    for value, size in enumerate(sizes):
        launch(fill, (1,))(torch.empty(size), value, size)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except BaseException as error:
        return f"{type(error).__name__}: {error} {error.__cause__}"
    return None


def in_parallel(driver):
    driver.while_compiling = driver.while_building = threading.Barrier(2, timeout=WAIT).wait
    compile_ahead(lambda: fills(1, 2, 1, 2, 2))
    yield driver.drain()
    fills(1, 2)
    yield driver.drain()
    compile_ahead(lambda: fills(1, 2))
    yield driver.drain()


def failing_kernel(driver):
    compile_ahead(lambda: fills(3, 4))
    yield driver.drain()
    yield error_of(fills, 4, 3)
    yield driver.drain()


def failing_function(driver):
    yield error_of(compile_ahead, lambda: (fills(8), 1 / 0))
    yield driver.drain()
    fills(8)
    yield driver.drain()


def other_thread(driver):
    with ThreadPoolExecutor(1, initializer=driver.set_current_device, initargs=(1,)) as other:
        compile_ahead(lambda: other.submit(fills, 1).result())
        yield driver.drain()

        def launch_meanwhile():
            driver.while_compiling = lambda: None
            other.submit(fills, 16).result()

        driver.while_compiling = launch_meanwhile
        compile_ahead(lambda: fills(16))
        yield driver.drain()


def interrupted(driver):
    """Ctrl-C arrives while the caller waits for the first of two compilations, on one core."""

    def join(thread):
        workers.append(thread)
        begun.wait(WAIT)
        raise KeyboardInterrupt

    begun, cancelled, workers = threading.Event(), threading.Event(), []
    driver.while_compiling = lambda: (begun.set(), cancelled.wait(WAIT))
    with mock.patch.object(os, "sched_getaffinity", lambda _: {0}), mock.patch.object(threading.Thread, "join", join):
        yield error_of(compile_ahead, lambda: fills(32, 64))
    cancelled.set()
    workers[0].join()
    yield driver.drain()
    driver.while_compiling = lambda: None
    fills(32, 64)
    yield driver.drain()


def memory(driver):
    alive = weakref.WeakSet()

    def layers():
        for _ in range(5):
            alive.add(out := torch.empty(1))
            launch(fill, (1,))(out, 0, 1)

    compile_ahead(lambda: (layers(), driver.events.append(("alive", len(alive)))))
    yield driver.drain()
    yield len(alive)


def after_main(driver, findings):
    threading.main_thread().join()
    driver.set_current_device(1)
    with mock.patch.object(triton.compiler, "compile", driver.recorded_compile):
        compile_ahead(lambda: fills(128))
    print(json.dumps(findings | {"after_main": driver.drain()}))


def main():
    driver, findings = Recorder(), {}
    triton.runtime.driver.set_active(driver)
    driver.set_current_device(1)
    with (
        mock.patch.object(triton.compiler, "compile", driver.recorded_compile),
        mock.patch.object(os, "sched_getaffinity", lambda _: {0, 1}),
    ):
        for case in (in_parallel, failing_kernel, failing_function, other_thread, interrupted, memory):
            driver.while_compiling = driver.while_building = lambda: None
            findings[case.__name__] = list(case(driver))
    findings["threads"] = [thread.name for thread in threading.enumerate()]
    threading.Thread(target=after_main, args=(driver, findings)).start()


if __name__ == "__main__":
    main()
