"""The Nemotron-H paper's setting: 65,536 tokens in, 1,024 out, at the largest batch that fits. The paper reports 3×.

Reading a prompt for every row would take minutes. One is read and timed, and its state is copied to all rows, which
then decode. Throughput counts that reading once for each row.
"""

from collections.abc import Iterator
from functools import partial

import fastdecode
from bench.stages.records import Row
from bench.stages.setting import Setting
from fastdecode import families
from fastdecode.cache.store import free_bytes
from fastdecode.measure.timing import random_prompt, time_once

SHAPES = ("Llama-3.1-8B", "Nemotron-H-8B")
NEW_TOKENS = 1024
RESERVE = 6 << 30  # for activations, graphs and the self-check


def _throughput(shape: str, setting: Setting) -> Row:
    tokens, steps = setting.size(65536, 40), setting.size(64, 3)
    model = fastdecode.patch(setting.model(shape), max_length=tokens + NEW_TOKENS, strict=True)
    layout, prompt = families.read(model).layout(), random_prompt(model, 1, tokens)
    # The self-check holds two more copies of the recurrent state, and the prompt is read in a row of its own.
    row_bytes = layout.nbytes(1, tokens + NEW_TOKENS) + 2 * layout.nbytes(1, 256)
    batch = setting.size(max(1, ((free_bytes(setting.device) or 0) - RESERVE) // row_bytes - 1), 3)
    time_once(model, prompt[:, : tokens // 16].expand(batch, -1), 2)
    timing = time_once(model, prompt.expand(batch, -1), steps)
    seconds = batch * (timing.first_token_seconds + NEW_TOKENS / timing.decode_rate)
    return {
        "batch": batch,
        "one prompt, s": timing.first_token_seconds,
        "decode tokens/s": timing.decode_rate,
        "output tokens/s": batch * NEW_TOKENS / seconds,
    }


def run(setting: Setting) -> Iterator[Row]:
    peer = None
    for row in setting.attempt_all([({"shape": shape}, partial(_throughput, shape, setting)) for shape in SHAPES]):
        peer = peer or row
        rates = ("decode tokens/s", "output tokens/s")
        yield row | {f"{rate}, ratio": row[rate] / peer[rate] for rate in rates if rate in row and rate in peer}
