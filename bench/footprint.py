"""The first call of a fresh process on a CPU: seconds from `patch` to the first token, and peak memory.

Memory is the peak resident size above the imports, as a ratio to the weights plus the filled cache.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import fastdecode
from fastdecode import families
from fastdecode.measure import memory, present
from fastdecode.measure.shapes import SHAPES, random_model, skeleton
from fastdecode.measure.timing import Stopwatch, random_prompt

NEW_TOKENS = 16


def first_call(shape: str, tokens: int) -> present.Row:
    cpu = torch.device("cpu")
    skeleton(shape, torch.bfloat16)  # imports the model's own modules
    memory.reset_peak(cpu)
    imports = psutil.Process().memory_info().rss
    model = random_model(shape, torch.bfloat16, cpu)
    prompt = random_prompt(model, 1, tokens)
    needed = sum(weight.nbytes for weight in model.parameters())
    needed += families.read(model).layout().nbytes(1, tokens + NEW_TOKENS)

    memory.reset_peak(cpu)
    watch = Stopwatch()
    fastdecode.patch(model, strict=True).generate(prompt, max_new_tokens=NEW_TOKENS, streamer=watch.streamer)
    peak = memory.peak_bytes(cpu) - imports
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["smollm2-135m", "hybrid-250m", "mistral-135m"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[32, 2000, 20000])
    options = parser.parse_args()
    rows = []
    for shape in options.shapes:
        for tokens in options.prompts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                rows.append(fresh.submit(first_call, shape, tokens).result())
    print(present.table(rows))


if __name__ == "__main__":
    main()
