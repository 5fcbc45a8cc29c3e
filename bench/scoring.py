"""lm-eval's `loglikelihood` on multiple-choice requests: fastdecode beside stock's HFLM, in alternation.

pip install "lm-eval[hf]"
python bench/scoring.py

Each system first tries both dtypes on one question, and is then timed in its faster one.
"""

import logging
import random
import statistics
import sys
import time
from functools import partial
from typing import Any

import common
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import fastdecode
from fastdecode.lm_eval import FastdecodeLM
from fastdecode.measure import present
from fastdecode.measure.shapes import SHAPES, random_model
from fastdecode.measure.timing import alternate

TARGET = 1.5
CHOICES = 4
BATCHES = (1, 8)  # for stock
# The tokens of a prefix that all questions share, and the ranges of a question's and a choice's.
WORKLOADS = {
    "sentences, no examples": (0, (24, 48), (6, 20)),
    "one letter, shared examples": (96, (24, 48), (1, 1)),
    "one letter, no examples": (0, (48, 96), (1, 1)),  # HFLM too reads each of these questions once
}


def requests_of(workload: str, questions: int, vocabulary: int) -> list[Instance]:
    chance, (shared, question, choice) = random.Random(0), WORKLOADS[workload]

    def words(fewest: int, most: int) -> str:
        return "".join(f" <{chance.randrange(2, vocabulary - 1)}>" for _ in range(chance.randint(fewest, most)))

    examples = words(shared, shared)
    contexts = [examples + words(*question) for _ in range(questions)]
    return [Instance("loglikelihood", {}, (each, words(*choice)), 0) for each in contexts for _ in range(CHOICES)]


def timed(system: Any, requests: list[Instance]) -> tuple[float, list[float]]:
    began = time.perf_counter()
    answers = system.loglikelihood(requests, disable_tqdm=True)
    return time.perf_counter() - began, [logprob for logprob, _ in answers]


def try_dtypes(systems: dict[str, list[Any]], requests: list[Instance]) -> tuple[str, list[float]]:
    """The faster dtype, and the answers in float32."""
    trials = {}
    for name, (system, *_) in systems.items():
        trials[name] = min(timed(system, requests) for _ in range(4))
    return min(trials, key=trials.__getitem__), trials["float32"][1]


def main() -> int:
    parser = common.parser(__doc__, rounds=3)
    parser.add_argument("--shape", default="hybrid-250m", choices=SHAPES)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--questions", default=4, type=int)
    arguments = parser.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    vocabulary = SHAPES[arguments.shape]["vocab_size"]
    tokenizer = common.number_tokenizer(vocabulary)

    stock, ours = {}, {}
    for name in ("float32", "bfloat16"):
        model, twin = (random_model(arguments.shape, getattr(torch, name), arguments.device) for _ in range(2))
        stock[name] = [HFLM(model, tokenizer=tokenizer, batch_size=size, softmax_dtype="float32") for size in BATCHES]
        ours[name] = [FastdecodeLM(fastdecode.patch(twin, strict=True), tokenizer=tokenizer)]
    trial = requests_of(next(iter(WORKLOADS)), 1, vocabulary)
    (stock_dtype, expected), (our_dtype, found) = (try_dtypes(each, trial) for each in (stock, ours))

    rows, ratios = [], []
    for workload in WORKLOADS:
        requests = requests_of(workload, arguments.questions, vocabulary)
        systems = [*ours[our_dtype], *stock[stock_dtype]]
        rounds = alternate({system: partial(timed, system, requests) for system in systems}, arguments.rounds)
        fast, *slow = (len(requests) / statistics.median(seconds for seconds, _ in each) for each in rounds.values())
        ratios.append(fast / max(slow))
        rates = {f"stock, batch {size}": rate for size, rate in zip(BATCHES, slow, strict=True)}
        rows.append({"workload": workload, **rates, "fastdecode": fast, "× stock's best": ratios[-1]})
    error = max(abs(a - b) for a, b in zip(found, expected, strict=True))
    print(f"{arguments.shape} on {present.machine(arguments.device)}")
    print(f"Requests a second, stock in {stock_dtype} and fastdecode in {our_dtype}.")
    print(f"In float32, log-likelihoods differ by up to {error:.1e}.\n")
    print(present.table(rows))
    print(f"\nThe target of {TARGET}× is {'met' if min(ratios) >= TARGET else 'missed'}.")
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
