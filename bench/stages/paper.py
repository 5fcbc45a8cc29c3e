"""The Nemotron-H paper's setting: 65,536 tokens in, 1,024 out, at the largest batch that fits. The paper reports 3×.

It runs through continuous batching, with sharing off, so each row reads keys and values from pages of its own.

Measured: the time to read one prompt, and the whole batch's 1,024 steps, but for the first, which captures the graph.
Extrapolated: reading a prompt for every row would take minutes, so the first row's state is copied into the others'
slots and pages. "Output tokens/s" counts the one reading once for each row. "Decode tokens/s" leaves it out.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from transformers import GenerationConfig

import fastdecode
from bench.stages.records import Row
from bench.stages.setting import Setting
from fastdecode import families
from fastdecode.cache.paged import Sizes, is_paged
from fastdecode.cache.store import free_bytes
from fastdecode.engine.scheduler import Scheduler
from fastdecode.measure.timing import random_prompt
from tests.rehearsal.batching import store_config

SHAPES = ("Llama-3.1-8B", "Nemotron-H-8B")
RESERVE = 6 << 30  # for activations, logits, graphs and the kernel check


def _add(manager: Any, prompt: list[int], new: int) -> None:
    (request,) = manager.new_requests(prompt, None, manager.generation_config, {"max_new_tokens": new})
    if failure := manager.batcher.add(request):
        raise RuntimeError(failure.error)


def _copy_first_row(scheduler: Scheduler) -> None:
    """Copy the first row's state to the others, a layer at a time, since a copy of a whole row might not fit."""
    store, (first, *others) = scheduler.store, scheduler.rows
    for row in others:
        source, target = store.page_table([first.slot, row.slot]).long().to(store.layout.device)
        for spec, tensor in store.each():
            written, read = (target, source) if is_paged(spec) else (row.slot, first.slot)
            tensor[written] = tensor[read]
        row.fed = first.fed


def _throughput(shape: str, setting: Setting) -> Row:
    tokens, new, page_size = setting.size(65536, 40), setting.size(1024, 12), setting.size(256, 16)
    model = fastdecode.patch(setting.model(shape), max_length=tokens + new, strict=True)
    one_row = Sizes(slots=1, pages=-(-(tokens + new) // page_size), page_size=page_size, capacity=tokens + new)
    room = (free_bytes(setting.device) or 0) - RESERVE
    batch = setting.size(max(1, room // one_row.nbytes(families.read(model).layout())), 3)
    config = store_config(batch, page_size, batch * one_row.pages, allow_block_sharing=False, max_memory_percent=1.0)
    manager = model.init_continuous_batching(GenerationConfig(), config)
    batcher, prompt = manager.batcher, random_prompt(model, 1, tokens)[0].tolist()
    scheduler, batch = batcher.scheduler, batcher.sizes.slots

    def now() -> float:
        batcher.wait_for_device()
        return time.perf_counter()

    _add(manager, prompt[: tokens // 4], 1)  # so that the prompt's kernels are compiled
    while len(batcher):
        batcher.step()

    _add(manager, prompt, new)
    began = now()
    while not scheduler.rows or scheduler.rows[0].fed < len(prompt):
        batcher.step()
    reading = now() - began

    for _ in range(batch - 1):
        _add(manager, scheduler.rows[0].tokens, new - 1)
    scheduler.make_room()  # which gives them their slots and pages
    _copy_first_row(scheduler)
    pages = scheduler.store.page_table([row.slot for row in scheduler.rows])
    batcher.step()
    steps_ahead, began = bool(scheduler.queued), now()
    passes = [batcher.step() for _ in range(new - 2)]
    decode_rate = batch * (new - 2 - steps_ahead) / (now() - began)

    checks = {
        "rows share pages": pages.unique().numel() == pages.numel(),
        "the rows did not decode together": len(passes[-1]) == batch and not any(out.error for out in passes[-1]),
    }
    return {
        "batch": batch,
        "one prompt, s": reading,
        "decode tokens/s": decode_rate,
        "output tokens/s": new / (reading + new / decode_rate),
        "faults": "; ".join(fault for fault, holds in checks.items() if not holds),
    }


def run(setting: Setting) -> Iterator[Row]:
    peer = None
    for row in setting.attempt_all([({"shape": shape}, partial(_throughput, shape, setting)) for shape in SHAPES]):
        peer = peer or row
        rates = ("decode tokens/s", "output tokens/s")
        yield row | {f"{rate}, ratio": row[rate] / peer[rate] for rate in rates if rate in row and rate in peer}
