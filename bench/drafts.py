"""What drafts cost, on a GPU if there is one: python bench/drafts.py

rounds: a step that verifies drafts of each length, and a whole round with the head's drafting, in plain steps. Both are
timed through `generate`. The weights are random, so the speed-ups are derived from the published acceptance.
useless: the share of plain speed that is left when no draft is ever accepted.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import common
import torch

import fastdecode
from fastdecode.engine.drafters import Drafter
from fastdecode.engine.drafters.lookup import Lookup
from fastdecode.engine.row import Row as Request
from fastdecode.measure import present
from fastdecode.measure.present import Row
from fastdecode.measure.shapes import add_random_head, random_model
from fastdecode.measure.timing import alternate, random_prompt, wall_seconds

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = {"cpu": ("Qwen3.5-0.8B", "hybrid-250m"), "cuda": ("Nemotron-3-Nano-30B-A3B", "Qwen3.5-0.8B")}
PUBLISHED = 3.3  # tokens a round, for Qwen3-Next's head
CHANCE = 0.72  # of each draft token, at which seven drafts give that many
_STEPS = 24


def round_seconds(model: Any, length: int, **settings: Any) -> float:
    """The mean time of a step with a draft of this length, which the model rejects."""

    def lengths(drafter: Drafter, rows: Sequence[Request], size: int) -> list[int]:
        return [length * (row.budget > length) for row in rows]

    def guess(drafter: Drafter, rows: Sequence[Request], lengths: Sequence[int]) -> list[list[int]]:
        return [[1] * each for each in lengths]

    def note(drafter: Drafter, drafted: Sequence[int], accepted: Sequence[int]) -> None:
        moments.append(time.perf_counter())

    moments: list[float] = []
    with mock.patch.multiple(Drafter, lengths=lengths, note=note), mock.patch.object(Lookup, "guess", guess):
        model.generate(random_prompt(model, 1, 128), max_new_tokens=_STEPS + length + 2, **settings)
    return (moments[_STEPS] - moments[0]) / _STEPS


def rounds(model: Any, count: int) -> Iterator[Row]:
    prompt = random_prompt(model, 1, 128)
    for length in (1, 3, 7):
        sides = {
            "plain": partial(common.step_seconds, model, prompt, _STEPS + 1),
            "verify": partial(round_seconds, model, length, prompt_lookup_num_tokens=length),
            "round": partial(round_seconds, model, length, use_mtp=True),
        }
        seconds = common.warm_rounds(sides, count)
        costs = {name: common.ratios(seconds[name], seconds["plain"], name) for name in ("verify", "round")}
        cost = costs["round"]["round"]
        yield {
            "drafts": length,
            **costs["verify"],
            **costs["round"],
            f"derived speed-up at {PUBLISHED} tokens": PUBLISHED / cost if length + 1 > PUBLISHED else None,
            f"at a chance of {CHANCE}": sum(CHANCE**at for at in range(length + 1)) / cost,
        }


def useless(model: Any, count: int) -> Iterator[Row]:
    drafts = {"plain": {}, "head": {"use_mtp": True}, "lookup": {"prompt_lookup_num_tokens": 7}}
    for batch, context in ((1, 16), (1, 2048), (4, 16), (32, 16)):
        prompts = random_prompt(model, batch, context)
        settings = {"max_new_tokens": 128, "do_sample": True, "top_k": 0}
        calls = {
            "generate": partial(model.generate, prompts, **settings),
            "generate_batch": partial(model.generate_batch, prompts.tolist(), progress_bar=False, **settings),
        }
        for interface, call in calls.items():
            sides = {name: partial(wall_seconds, partial(call, **own), DEVICE) for name, own in drafts.items()}
            seconds = alternate(sides, count)
            kept = {name: min(seconds["plain"]) / min(seconds[name]) for name in ("head", "lookup")}
            yield {"interface": interface, "batch": batch, "context": context, **kept}


def main() -> None:
    parts = {"rounds": rounds, "useless": useless}
    options = common.parser(__doc__, rounds=5, shapes=SHAPES[DEVICE.type], parts=parts).parse_args()
    print(present.machine(DEVICE))
    for shape in options.shapes:
        model = fastdecode.patch(add_random_head(random_model(shape, torch.bfloat16, DEVICE)), strict=True)
        for part in options.parts:
            print(f"\n{shape}, {part}\n{present.table(list(parts[part](model, options.rounds)))}", flush=True)


if __name__ == "__main__":
    main()
