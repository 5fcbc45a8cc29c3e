"""How much faster than stock SmolLM2 generates under nnsight on this CPU, outside a trace and inside one.

Each case takes turns with the same one on stock code, and the median ratio counts.
"""

from functools import partial
from typing import Any

import common
import nnsight
import torch
from common import CPU

import fastdecode
from fastdecode.measure.shapes import random_model
from fastdecode.measure.timing import random_prompt, wall_seconds

SETTINGS = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}


def outside_a_trace(lm: Any, prompt: torch.Tensor) -> None:
    lm.generate(prompt, **SETTINGS)


def read_one_layer(lm: Any, prompt: torch.Tensor) -> None:
    with lm.generate(prompt, **SETTINGS) as tracer:
        for _ in tracer.iter[: SETTINGS["max_new_tokens"]]:
            lm.model.layers[15].output.save()


def edit_one_layer(lm: Any, prompt: torch.Tensor) -> None:
    with lm.generate(prompt, **SETTINGS) as tracer:
        for _ in tracer.iter[: SETTINGS["max_new_tokens"]]:
            lm.model.layers[15].output[:, -1] += 1


def read_every_layer(lm: Any, prompt: torch.Tensor) -> None:
    with lm.generate(prompt, **SETTINGS) as tracer:
        for _ in tracer.iter[: SETTINGS["max_new_tokens"]]:
            for layer in lm.model.layers:
                layer.output.save()


def main() -> None:
    rounds = common.parser(__doc__, rounds=3).parse_args().rounds
    stock = random_model("smollm2-135m", torch.bfloat16, CPU)
    ours = fastdecode.patch(common.sharing_weights(stock), strict=True)
    prompt, tokenizer = random_prompt(stock, 1, 16), common.number_tokenizer(stock.config.vocab_size)
    wrap = partial(nnsight.TransformersModel, task="text-generation", tokenizer=tokenizer, device=CPU)
    models = {"stock": wrap(stock), "ours": wrap(ours)}
    rows = []
    for case in (outside_a_trace, read_one_layer, edit_one_layer, read_every_layer):
        runs = {name: partial(wall_seconds, partial(case, lm, prompt), CPU) for name, lm in models.items()}
        times = common.warm_rounds(runs, rounds)
        ratios = common.ratios(times["stock"], times["ours"], "times stock's speed")
        rows.append({"case": case.__name__.replace("_", " ")} | ratios)
    common.print_tables([rows])


if __name__ == "__main__":
    main()
