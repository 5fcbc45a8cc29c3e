"""Continuous batching on this CPU: beside llama.cpp's, and as the number of requests grows.

pip install ".[llama-cpp]"    # for the part "peer"; it compiles llama.cpp for this CPU
python bench/batching.py
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import fastdecode
from fastdecode.measure import present
from fastdecode.measure.memory import peak_bytes, reset_peak
from fastdecode.measure.present import Row
from fastdecode.measure.shapes import SHAPES, random_model

CPU = torch.device("cpu")
SLOTS = 8

Requests = list[tuple[list[int], int]]


def workload(count: int) -> Requests:
    """Prompts of 8 to 96 tokens. The answers' lengths, 8 to 256, are uniform in their logarithm."""
    chance, requests = random.Random(0), []
    for _ in range(count):
        prompt = chance.choices(range(3, 30000), k=chance.randint(8, 96))
        requests.append((prompt, int(8 * 32 ** chance.random())))
    return requests


def rate(model: Any, requests: Requests, slots: int) -> float:
    """New tokens a second, from making the manager to its last result."""
    began, sizes = time.perf_counter(), ContinuousBatchingConfig(max_requests_per_batch=slots)
    with model.continuous_batching_context_manager(
        GenerationConfig(eos_token_id=-1), continuous_batching_config=sizes
    ) as manager:
        for prompt, new in requests:
            manager.add_request(prompt, max_new_tokens=new)
        tokens = sum(len(manager.get_result().generated_tokens) for _ in requests)
    if tokens != sum(new for _, new in requests):
        raise RuntimeError("a request ended early")
    return tokens / (time.perf_counter() - began)


def peer(shape: str, model: Any, rounds: int) -> Iterator[Row]:
    """The systems take turns on 48 requests and 8 slots."""
    requests, script = workload(48), Path(__file__).with_name("llama_cpp_peer.py")
    command = [sys.executable, str(script), json.dumps(SHAPES[shape]), str(torch.get_num_threads()), "BF16"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdin and process.stdout
        if not process.stdout.readline():
            raise SystemExit(f'llama.cpp could not run {shape}. It comes with: pip install ".[llama-cpp]"')
        pairs = []
        for _ in range(rounds):
            print(json.dumps({"slots": SLOTS, "requests": requests}), file=process.stdin, flush=True)
            pairs.append((json.loads(process.stdout.readline())[0], rate(model, requests, SLOTS)))
    ratios = [ours / theirs for theirs, ours in pairs]
    theirs, ours = map(statistics.median, zip(*pairs, strict=True))
    spread = {"ratio": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
    yield {"shape": shape, "tokens/s": ours, "llama.cpp": theirs, **spread}


def scale(shape: str, model: Any, rounds: int) -> Iterator[Row]:
    """The same 100 requests' lengths, once and ten times over. The short run comes before and after the long one."""
    lengths = [(len(prompt), new) for prompt, new in workload(100)]
    for count in (100, 1000, 100):
        chance = random.Random(1)
        requests = [(chance.choices(range(3, 30000), k=size), new) for size, new in lengths * (count // 100)]
        reset_peak(CPU)
        found = rate(model, requests, SLOTS)
        yield {"shape": shape, "requests": count, "tokens/s": found, "peak MB": peak_bytes(CPU) / 1e6}


PARTS = {"peer": peer, "scale": scale}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["smollm2-135m", "hybrid-250m"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(present.machine(CPU))
    for part in options.parts:
        rows = []
        for shape in options.shapes:
            model = fastdecode.patch(random_model(shape, torch.bfloat16, CPU), strict=True)
            rate(model, workload(2), SLOTS)
            rows += PARTS[part](shape, model, options.rounds)
        print(f"\n{present.table(rows)}", flush=True)


if __name__ == "__main__":
    main()
