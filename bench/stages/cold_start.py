"""Seconds from `patch` to the first two tokens in a new process, with empty disk caches and then with warm ones."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import fastdecode
from bench.stages.records import Row
from bench.stages.setting import Setting
from fastdecode.measure.timing import random_prompt, synchronize, time_generate

SHAPE = "Nemotron-H-8B"
TARGET_SECONDS = 5


def first_call(setting: Setting, shape: str) -> Row:
    """Time `patch` and the first two tokens, in a process that hasn't used fastdecode yet."""
    model = setting.model(shape)
    prompt = random_prompt(model, 1, setting.size(128, 4))
    synchronize(setting.device)
    began = time.perf_counter()
    fastdecode.patch(model, strict=True)
    patching = time.perf_counter() - began
    timing = time_generate(model, prompt, 2)
    first = patching + timing.first_token_seconds
    return {
        "patch, s": patching,
        "patch to first token, s": first,
        "first to second token, s": 1 / timing.decode_rate,
        **{f"{phase}, s": seconds for phase, seconds in fastdecode.explain(model).seconds.items()},
        **setting.target(f"{TARGET_SECONDS} s from patch to the first token", first <= TARGET_SECONDS),
    }


def _in_a_new_process(setting: Setting) -> Row:
    setting.drop_model()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(first_call, setting, SHAPE).result()


def run(setting: Setting) -> Iterator[Row]:
    """Measure in this process, whose disk caches start empty, and then in a new one that finds them filled."""
    calls = {"empty": partial(first_call, setting, SHAPE), "warm": partial(_in_a_new_process, setting)}
    return setting.attempt_all([({"shape": SHAPE, "disk caches": caches}, call) for caches, call in calls.items()])
