"""One shallow Nemotron-H, strict: its step must be replayed as a CUDA graph, both as one opaque op and traced."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import fastdecode
from bench.stages.records import Row
from bench.stages.setting import Setting
from fastdecode.measure.timing import random_prompt
from tests.rehearsal.verdicts import SHORTFALL_LIMIT, shortfall, step_faults

SHAPE = "Nemotron-H-8B"
METHODS = {"opaque": "torch.compile", "traced": "torch.compile, traced"}


class OwnLinear(torch.nn.Linear):
    """A projection with a forward of its own has to be called, so a step that holds one is traced."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)


def _prove(setting: Setting, kind: str) -> Row:
    model = setting.model(SHAPE, cut_down=True, fresh=True)
    if kind == "traced":
        next(module for name, module in model.named_modules() if name.endswith("down_proj")).__class__ = OwnLinear
    fastdecode.patch(model, backend="triton", compile=True, strict=True)
    prompt, new = random_prompt(model, 1, setting.size(16, 2)), setting.size(16, 2)
    text = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new, do_sample=False)
    explanation = fastdecode.explain(model)
    print(explanation)
    faults = step_faults(explanation, METHODS[kind], not setting.toy)
    below = shortfall(fastdecode.unpatch(model), text, new)
    if not below <= SHORTFALL_LIMIT:
        faults.append("a token is far from stock's choice")
    return {
        "method": "; ".join(sorted({step.method for step in explanation.steps})),
        "CUDA graph": any(step.graph for step in explanation.steps),
        "below stock's best": below,
        **{f"{phase}, s": seconds for phase, seconds in explanation.seconds.items()},
        "faults": "; ".join(faults),
    }


def run(setting: Setting) -> Iterator[Row]:
    if setting.toy:  # a toy's few C++ kernels don't repay a precompiled header
        from torch._inductor import config

        config.cpp_cache_precompile_headers = False
    shape = f"{SHAPE}, one layer of each kind"
    return setting.attempt_all([({"shape": shape, "step": kind}, partial(_prove, setting, kind)) for kind in METHODS])
