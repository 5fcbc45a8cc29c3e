"""The stages that time plain `generate` calls and single kernels."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import fastdecode
from bench.cases import CASES, Maker
from bench.stages.setting import Setting
from fastdecode.kernels import tuning
from fastdecode.measure.compare import FASTDECODE, STOCK, STOCK_COMPILED, Case, measure
from fastdecode.measure.present import Row
from fastdecode.measure.timing import random_prompt, time_best

PROMPTS = {"Nemotron-H-8B": 128, "Mistral-7B-v0.1": 4200, "Llama-3.2-1B": 128}  # Mistral's is past its window
# The headline first, and the slowest to compile last.
ROUNDS = (
    ((FASTDECODE, STOCK), (1,)),
    ((STOCK_COMPILED,), (1,)),
    ((FASTDECODE, STOCK), (8, 64)),
    ((STOCK_COMPILED,), (8, 64)),
)


def bandwidth(setting: Setting) -> Iterator[Row]:
    yield {"GB/s": setting.bandwidth() / 1e9}


def _measured(setting: Setting, model: Any, row: Row, case: Case, ceiling: float) -> Row:
    row = {**row, "batch": case.batch, "prompt": case.prompt}
    return setting.attempt(row, partial(measure, model, row["system"], case, ceiling, 2))


def decode(setting: Setting) -> Iterator[Row]:
    ceiling = setting.bandwidth()
    for systems, batches in ROUNDS:
        for shape, prompt in PROMPTS.items():
            model = setting.model(shape)
            for system in systems:
                for batch in batches:
                    case = Case(batch, setting.size(prompt, 12), setting.size(96 if system == FASTDECODE else 24, 3))
                    yield _measured(setting, model, {"shape": shape, "system": system}, case, ceiling)
            del model


def _first_token(model: Any, tokens: int) -> Row:
    seconds = time_best(model, random_prompt(model, 1, tokens), 1, 2).first_token_seconds
    return {"first token ms": 1e3 * seconds, "prefill tokens/s": tokens / seconds}


def first_token(setting: Setting) -> Iterator[Row]:
    for shape in PROMPTS:
        model = setting.model(shape)
        for system, prepare in ((FASTDECODE, partial(fastdecode.patch, strict=True)), (STOCK, fastdecode.unpatch)):
            for tokens in (setting.size(128, 4), setting.size(4096, 20)):
                row = {"shape": shape, "system": system, "prompt": tokens}
                yield setting.attempt(row, partial(_first_token, prepare(model), tokens))
        del model


def _host_seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _kernel(name: str, setting: Setting, ceiling: float) -> Row:
    timer = _host_seconds if setting.toy else tuning.device_seconds
    case = CASES[name](Maker(setting.device, torch.bfloat16, setting.size(1, 64)))
    with tuning.enabled():
        case.call("triton")
    seconds = timer(partial(case.call, "triton"))
    row = {
        "µs": 1e6 * seconds,
        "GB/s": case.moved / seconds / 1e9,
        "% of bandwidth": 100 * case.moved / seconds / ceiling,
    }
    row["reference µs"] = 1e6 * timer(partial(case.call, "reference"))
    return row | ({"peer µs": 1e6 * timer(case.peer)} if case.peer else {})


def kernels(setting: Setting) -> Iterator[Row]:
    ceiling = setting.bandwidth()
    for name in CASES:
        yield setting.attempt({"op": name}, partial(_kernel, name, setting, ceiling))


def quantized(setting: Setting) -> Iterator[Row]:
    case, ceiling = Case(1, setting.size(128, 12), setting.size(96, 3)), setting.bandwidth()
    for shape in ("Llama-3.2-1B", "Nemotron-H-8B"):
        for dtype in ("int4", "int8"):
            row = {"shape": shape, "weights": dtype, "system": FASTDECODE}
            yield _measured(setting, fastdecode.quantize(setting.model(shape), dtype), row, case, ceiling)


def _drafted(model: Any, setting: Setting) -> Row:
    """Drafts hold as far as the random weights go round a loop, so read the rate beside the acceptance."""
    prompt, new = random_prompt(model, 1, setting.size(128, 12)), setting.size(256, 12)
    row = {"plain tokens/s": time_best(model, prompt, new, 2).decode_rate}
    row["lookup tokens/s"] = time_best(model, prompt, new, 2, prompt_lookup_num_tokens=7).decode_rate
    row["acceptance"] = fastdecode.explain(model).acceptance
    long = random_prompt(model, 1, setting.size(4096, 20))
    for name, samples in (("first token ms", 1), ("of 8 samples", 8)):
        row[name] = 1e3 * time_best(model, long, 1, 2, do_sample=True, num_return_sequences=samples).first_token_seconds
    fastdecode.patch(model, strict=True, prefix_cache_bytes=1 << 30)
    return row | {"from a snapshot": 1e3 * time_best(model, long, 1, 2).first_token_seconds}


def drafts(setting: Setting) -> Iterator[Row]:
    for shape in ("Llama-3.2-1B", "Nemotron-H-8B"):
        yield setting.attempt(
            {"shape": shape}, partial(_drafted, fastdecode.patch(setting.model(shape), strict=True), setting)
        )
