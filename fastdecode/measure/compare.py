"""One benchmark case, for fastdecode and for stock transformers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fastdecode.engine.graphs.capture import Taped
from fastdecode.engine.graphs.capturer import CapturedStep
from fastdecode.engine.row import Row
from fastdecode.engine.runner import Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.hf.api import patch, unpatch, warmup
from fastdecode.hf.runtime import runtime_of
from fastdecode.measure.bandwidth import step_bytes
from fastdecode.measure.memory import peak_bytes, reset_peak
from fastdecode.measure.timing import random_prompt, time_generate
from fastdecode.ops.modes import plain_modes
from fastdecode.ops.registry import triton_kernels

FASTDECODE, STOCK, STOCK_COMPILED = "fastdecode", "stock", "stock compiled"


@dataclass(frozen=True)
class Case:
    batch: int
    prompt: int
    new: int


def measure(model: Any, system: str, case: Case, bandwidth: float, runs: int, backend: str = "auto") -> dict[str, Any]:
    """Time one case on one system. After fastdecode the model stays patched, so later cases reuse its compiled code."""
    kwargs = {"cache_implementation": "static"} if system == STOCK_COMPILED else {}  # on a GPU, generate then compiles
    if system == FASTDECODE:
        patch(model, backend=backend, strict=True)
        if model.device.type == "cuda":  # only `warmup` tunes
            warmup(model, [case.batch], case.prompt + case.new)
    else:
        unpatch(model)
    reset_peak(model.device)
    timing = time_generate(model, random_prompt(model, case.batch, case.prompt), case.new, runs, **kwargs)
    moved = timing.decode_rate / case.batch * step_bytes(model, case.batch, case.prompt + case.new // 2)
    return {
        "system": system,
        "batch": case.batch,
        "prompt": case.prompt,
        "first token ms": timing.first_token_seconds * 1e3,
        "prefill tokens/s": timing.prefill_rate,
        "decode tokens/s": timing.decode_rate,
        "GB/s": moved / 1e9,
        "% of bandwidth": 100 * moved / bandwidth,
        "peak MB": peak_bytes(model.device) / 1e6,
    }


@contextmanager
def step_after_prompt(model: Any, case: Case, backend: str, steps: int) -> Iterator[tuple[Runner, CapturedStep]]:
    """Read a random prompt, and yield the captured greedy step, which can be called `steps` times to decode on."""
    runner = runtime_of(patch(model, backend=backend, strict=True)).runner(model)
    store = runner.pool.take(case.batch, case.prompt + steps + 2)
    prompts = random_prompt(model, case.batch, case.prompt).tolist()
    Scheduler(runner, store, [Row(slot, tokens, budget=2) for slot, tokens in enumerate(prompts)]).finish()
    with plain_modes(model.device):
        yield runner, runner.step(store, case.batch, 1, sampled=False)
    runner.pool.give_back(store)


def time_per_op(model: Any, case: Case, backend: str = "auto", steps: int = 16) -> list[dict[str, Any]]:
    """Where a decode step's time goes: by native op on a CPU, and by kernel on a GPU.

    Dependent launch is turned off, because with it a kernel's time includes its wait for the one before.
    """
    calls: dict[str, int] = defaultdict(int)
    seconds: dict[str, float] = defaultdict(float)
    with step_after_prompt(model, case, backend, steps) as (runner, step), ExitStack() as stack:
        replay, eager = step.captures[0], step.functions[0]
        if runner.capturer.context.backend == "triton":
            stack.enter_context(triton_kernels("launch").plain())
            triton_kernels("launch").compile_ahead(eager)
        if isinstance(replay, Taped):
            for name, time in (entry for _ in range(steps) for entry in replay.tape.profile()):
                calls[name] += 1
                seconds[name] += time
        else:
            with torch.profiler.profile() as profile:
                for _ in range(steps):
                    eager()
            on_gpu = model.device.type == "cuda"
            for event in profile.key_averages():
                if not on_gpu or event.device_type == torch.autograd.DeviceType.CUDA:
                    calls[event.key] += event.count
                    seconds[event.key] += 1e-6 * (event.self_device_time_total if on_gpu else event.self_cpu_time_total)
    total = sum(seconds.values())
    return [
        {
            "op": name,
            "calls a step": calls[name] / steps,
            "µs a step": time / steps * 1e6,
            "% of step": 100 * time / total,
        }
        for name, time in sorted(seconds.items(), key=lambda item: -item[1])
        if time > 0
    ]
