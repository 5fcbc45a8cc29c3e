"""Batch-1 decode of one model, from its first call to each kernel's time, and stock as the peer."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

import fastdecode
from bench.stages.cold_start import first_call
from bench.stages.graph import METHODS
from bench.stages.records import Row
from bench.stages.setting import Setting
from fastdecode.measure.compare import (
    FASTDECODE,
    STOCK,
    STOCK_COMPILED,
    Case,
    measure,
    step_after_prompt,
    time_per_op,
)
from fastdecode.measure.timing import random_prompt, synchronize, time_generate
from tests.rehearsal.verdicts import step_faults

NEMOTRON, LLAMA = "Nemotron-H-8B", "Llama-3.2-1B"
LEAD = 4  # untimed replays, which let the host get ahead of the device
TARGET_SHARES = {NEMOTRON: 85, LLAMA: 78}  # per cent
TARGET_RATIOS = {STOCK: 2.0, STOCK_COMPILED: 1.3}
# NVIDIA's figures, by the name that torch gives the card.
NOMINAL_GB_S = {
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H100 PCIe": 2000,
    "NVIDIA H100 NVL": 3900,
    "NVIDIA H200": 4800,
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA A100-SXM4-40GB": 1555,
}


class NeverStop(StoppingCriteria):
    """A user's criterion has to see each token before the next step starts, so the host can't run ahead."""

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _case(setting: Setting) -> Case:
    return Case(1, setting.size(128, 4), setting.size(128, 3))


def shares(setting: Setting, shape: str, moved: float, measured: float, card: str) -> Row:
    """Judge the GB/s `moved` against the card's nominal bandwidth, or the `measured` one for an unknown card."""
    nominal = NOMINAL_GB_S.get(card)
    target = TARGET_SHARES[shape]
    ceiling = f"the nominal {nominal / 1000} TB/s" if nominal else "the measured bandwidth (the nominal is unknown)"
    return {
        "measured GB/s": measured,
        "nominal GB/s": nominal,
        "% of nominal": nominal and 100 * moved / nominal,
        **setting.target(f"{target}% of {ceiling}", 100 * moved / (nominal or measured) >= target),
    }


def _warmup(setting: Setting, shape: str) -> Row:
    model = fastdecode.patch(setting.model(shape), strict=True)
    before, began = dict(fastdecode.explain(model).seconds), time.perf_counter()
    fastdecode.warmup(model)
    synchronize(setting.device)
    row = {"warmup, s": time.perf_counter() - began}
    after = fastdecode.explain(model).seconds
    return row | {f"{phase}, s": seconds - before.get(phase, 0.0) for phase, seconds in after.items()}


def _decode(setting: Setting, shape: str) -> Row:
    model, ceiling = setting.model(shape), setting.bandwidth()
    row = measure(model, FASTDECODE, _case(setting), ceiling, setting.size(3, 1))
    row |= shares(setting, shape, row["GB/s"], ceiling / 1e9, "" if setting.toy else torch.cuda.get_device_name())
    faults = step_faults(fastdecode.explain(model), METHODS["opaque"], not setting.toy)
    return row | {"faults": "; ".join(setting.size(faults, []))}  # a toy's step is neither Triton's nor compiled


def device_seconds_a_step(model: Any, case: Case, steps: int = 64) -> float:
    """A decode step's time on a GPU, from two events around a run of replays."""
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with step_after_prompt(model, case, "auto", LEAD + steps) as (_, step):
        for index in range(LEAD + steps):
            if index == LEAD:
                began.record()
            step.captures[0]()
        ended.record()
        ended.synchronize()
    return began.elapsed_time(ended) / 1e3 / steps


def host_seconds_a_token(model: Any, case: Case) -> float:
    """The median time from the end of one wait for a token to the start of the next: Python, and CUDA's own calls."""
    wait, times = torch.cuda.Event.synchronize, []

    def timed_wait(event: torch.cuda.Event) -> None:
        times.append(time.perf_counter())
        wait(event)
        times.append(time.perf_counter())

    prompt = random_prompt(model, case.batch, case.prompt)
    settings = {"do_sample": False, "max_new_tokens": case.new, "min_new_tokens": case.new}
    with mock.patch.object(torch.cuda.Event, "synchronize", timed_wait):
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)
    return statistics.median(began - ended for ended, began in zip(times[1::2], times[2::2], strict=False))


def _one_token(setting: Setting, shape: str) -> Row:
    """A token's time with and without running ahead, the device's and the host's parts of it, and each kernel's."""
    model, case, runs = fastdecode.patch(setting.model(shape), strict=True), _case(setting), setting.size(2, 1)
    timed = partial(time_generate, model, random_prompt(model, 1, case.prompt), case.new, runs)
    whole = 1e3 / timed().decode_rate
    in_turns = 1e3 / timed(stopping_criteria=StoppingCriteriaList([NeverStop()])).decode_rate
    row: Row = {"ms": whole, "ms without running ahead": in_turns}
    if model.device.type == "cuda":
        device = 1e3 * device_seconds_a_step(model, case)
        host = 1e3 * host_seconds_a_token(model, case)
        row |= {"device ms": device, "host ms": host, "host ms not hidden": whole - device}
    ops = time_per_op(model, case, steps=setting.size(16, 1))  # last, because the profiler slows later launches
    if not ops:
        return row | {"note": "the profiler recorded no kernel"}
    plain = sum(op["µs a step"] for op in ops) / 1e3
    return row | {"ms in plain kernels": plain, "ops": [op | {"op": op["op"][:80]} for op in ops]}


def _headline(shape: str, setting: Setting) -> Iterator[Row]:
    parts = {
        "The first call, with empty caches": first_call,
        "Warmup": _warmup,
        "Decode": _decode,
        "One token": _one_token,
    }
    attempts = [({"table": table, "shape": shape}, partial(part, setting, shape)) for table, part in parts.items()]
    return setting.attempt_all(attempts)


nemotron = partial(_headline, NEMOTRON)
llama = partial(_headline, LLAMA)


def _stock(setting: Setting, system: str) -> Row:
    """Time stock against our earlier rate. There is no ratio if transformers should have compiled, and chose not to."""
    from torch._dynamo.utils import counters

    row = measure(setting.model(LLAMA), system, _case(setting), setting.bandwidth(), setting.size(3, 1))
    ours = [each["decode tokens/s"] for each in setting.rows_of("decode-llama") if "decode tokens/s" in each]
    notes = {
        "no ratio, because decode-llama gave no rate": not ours,
        "stock was not compiled": system == STOCK_COMPILED
        and not setting.toy
        and not counters["stats"]["unique_graphs"],
        "torch skipped stock's CUDA graph": counters["inductor"]["cudagraph_skips"],
    }
    if note := "; ".join(text for text, applies in notes.items() if applies):
        return row | {"note": note}
    ratio = ours[0] / row["decode tokens/s"]
    target = setting.target(f"{TARGET_RATIOS[system]}× {system}", ratio >= TARGET_RATIOS[system])
    return row | {"our tokens/s": ours[0], "our ratio": ratio} | target


def stock_compiled(setting: Setting) -> Iterator[Row]:
    attempts = [({"shape": LLAMA, "system": system}, partial(_stock, setting, system)) for system in TARGET_RATIOS]
    return setting.attempt_all(attempts)
