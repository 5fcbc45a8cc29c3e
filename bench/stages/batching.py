"""Continuous batching through the replayed step: right answers, no capture after `warmup`, and then its speed.

The answers come from one layer of each kind in fp32, where they can be held to stock's. A rehearsal replays the step
through the stand-in for a CUDA graph, and queues steps ahead as a GPU does.
"""

import random
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from transformers import GenerationConfig

import fastdecode
from bench.stages.graph import SHAPE
from bench.stages.records import Row
from bench.stages.setting import Setting
from tests.rehearsal.batching import answers, as_on_a_gpu, serve, store_config


def _answers(setting: Setting) -> Row:
    model = setting.model(SHAPE, cut_down=True, fresh=True).float()
    fastdecode.patch(model, backend="triton", compile=True, strict=True)
    torch.backends.cudnn.allow_tf32 = False  # for stock's convolution
    with as_on_a_gpu() if setting.toy else nullcontext():
        return answers(model, copies=setting.size(5, 1))


def _speed(setting: Setting) -> Row:
    """Time prompts and answers of 16 to 512 tokens, after a first run that compiles the kernels."""
    model = fastdecode.patch(setting.model(SHAPE, fresh=True), strict=True)
    slots, (shortest, longest) = setting.size(64, 3), setting.size((16, 512), (2, 20))
    chance, config = random.Random(0), store_config(slots, 256, pages=4 * slots, allow_block_sharing=False)
    requests = [
        {
            "input_ids": chance.choices(range(3, model.config.vocab_size), k=chance.randint(shortest, longest)),
            "max_new_tokens": chance.randint(shortest, longest),
        }
        for _ in range(4 * slots)
    ]
    manager = model.init_continuous_batching(GenerationConfig(), config)
    manager.warmup()
    serve(manager, requests)
    began = time.perf_counter()
    outputs = serve(manager, requests)
    seconds = time.perf_counter() - began
    return {
        "requests": len(requests),
        "slots": slots,
        "output tokens/s": sum(len(output.generated_tokens) for output in outputs) / seconds,
        "faults": next((output.error for output in outputs if output.error), ""),
    }


def run(setting: Setting) -> Iterator[Row]:
    return setting.attempt_all(
        [
            ({"table": "answers", "shape": f"{SHAPE}, one layer of each kind"}, partial(_answers, setting)),
            ({"table": "speed", "shape": SHAPE}, partial(_speed, setting)),
        ]
    )
