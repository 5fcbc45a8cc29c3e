"""Seconds from `patch` to the second token in a new process, with empty disk caches and then with warm ones."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import fastdecode
from bench.stages.setting import Setting
from fastdecode.measure.present import Row
from fastdecode.measure.timing import random_prompt, synchronize

SHAPE = "Nemotron-H-8B"
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FASTDECODE_CACHE_DIR")


def _start(setting: Setting) -> float:
    model = setting.model(SHAPE)
    prompt = random_prompt(model, 1, setting.size(128, 12))
    synchronize(setting.device)
    began = time.perf_counter()
    fastdecode.patch(model, strict=True).generate(prompt, max_new_tokens=2).tolist()
    return time.perf_counter() - began


def run(setting: Setting) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {name: f"{folder}/{name}" for name in CACHES}),
    ):
        for caches, target in (("empty", 30), ("warm", 10)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds = fresh.submit(_start, setting).result()
            yield {"shape": SHAPE, "disk caches": caches, "seconds": seconds, "target": target}
