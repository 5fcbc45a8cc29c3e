"""What hooks, steering, hidden states and log-probabilities cost, as a share of plain decode speed on this CPU.

Each case takes turns with its baseline, and the median ratio counts.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import fastdecode
from fastdecode.measure import present
from fastdecode.measure.present import Row
from fastdecode.measure.shapes import random_model
from fastdecode.measure.timing import random_prompt

CPU = torch.device("cpu")
TOKENS = 32
SAMPLED = {"do_sample": True, "top_p": 0.9, "top_k": 0}


def seconds(model: Any, prompt: torch.Tensor, **settings: Any) -> float:
    began = time.perf_counter()
    model.generate(prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, return_dict_in_generate=True, **settings)
    return time.perf_counter() - began


def compare(case: str, rounds: int, ours: Callable[[], float], plain: Callable[[], float]) -> Row:
    ours(), plain()
    ratios = sorted(plain() / ours() for _ in range(rounds))
    return {"case": case, "share of plain speed": statistics.median(ratios), "lowest": ratios[0], "highest": ratios[-1]}


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def cases(shape: str, rounds: int) -> Iterator[Row]:
    model = fastdecode.patch(random_model(shape, torch.bfloat16, CPU), strict=True)
    one, eight, vector = random_prompt(model, 1, 2), random_prompt(model, 8, 2), torch.randn(model.config.hidden_size)
    hooked, steered, plain = sharing_weights(model), sharing_weights(model), partial(seconds, model, one)
    hooked.model.layers[5].register_forward_hook(lambda _, args, output: output + vector.to(output.dtype))
    fastdecode.steer(steered, 5, vector)
    yield compare("a hook that steers one layer", rounds, partial(seconds, hooked, one), plain)
    yield compare("steer", rounds, partial(seconds, steered, one), plain)
    yield compare("output_hidden_states", rounds, partial(plain, output_hidden_states=True), plain)
    if "hybrid" in shape:
        yield compare("output_ssm_states, one layer", rounds, partial(plain, output_ssm_states=[0]), plain)
    sampled = partial(seconds, model, eight, **SAMPLED)
    for flag in ("output_logits", "output_scores", "output_logprobs"):
        yield compare(f"{flag}, top-p at batch 8", rounds, partial(sampled, **{flag: True}), sampled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["smollm2-135m", "hybrid-250m"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(present.machine(CPU))
    for shape in options.shapes:
        print(f"\n{shape}\n{present.table(list(cases(shape, options.rounds)))}", flush=True)


if __name__ == "__main__":
    main()
