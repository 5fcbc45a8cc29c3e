"""The first call of a fresh process on a CPU: seconds from `patch` to the first token, and peak memory.

Memory is the peak resident size above the imports, as a ratio to the weights plus the filled cache.
"""

import itertools

import common
import psutil
import torch
from common import CPU

import fastdecode
from fastdecode import families
from fastdecode.measure import memory, present
from fastdecode.measure.shapes import random_model, skeleton
from fastdecode.measure.timing import Stopwatch, random_prompt

NEW_TOKENS = 16


def first_call(shape: str, tokens: int) -> present.Row:
    skeleton(shape, torch.bfloat16)  # imports the model's own modules
    memory.reset_peak(CPU)
    imports = psutil.Process().memory_info().rss
    model = random_model(shape, torch.bfloat16, CPU)
    prompt = random_prompt(model, 1, tokens)
    needed = sum(weight.nbytes for weight in model.parameters())
    needed += families.read(model).layout().nbytes(1, tokens + NEW_TOKENS)

    memory.reset_peak(CPU)
    watch = Stopwatch()
    fastdecode.patch(model, strict=True).generate(prompt, max_new_tokens=NEW_TOKENS, streamer=watch.streamer)
    peak = memory.peak_bytes(CPU) - imports
    return {
        "shape": shape,
        "prompt": tokens,
        "patch to first token, s": watch.first_token_seconds,
        "decode tokens/s": watch.steps_per_second,
        "weights + cache, MB": needed / 1e6,
        "peak MB": peak / 1e6,
        "ratio": peak / needed,
    }


def main() -> None:
    parser = common.parser(__doc__, shapes=[*common.SMALL, "mistral-135m"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[32, 2000, 20000])
    options = parser.parse_args()
    cases = itertools.product(options.shapes, options.prompts)
    common.print_tables([[common.in_a_new_process(first_call, *case) for case in cases]])


if __name__ == "__main__":
    main()
