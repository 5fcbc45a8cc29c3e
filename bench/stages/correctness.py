"""Each kernel against the reference ops, and the captured step against stock transformers."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

import fastdecode
from bench.stages.points import POINTS
from bench.stages.records import Row
from bench.stages.setting import Setting
from fastdecode.measure.op_cases import Maker
from fastdecode.measure.op_list import Point
from fastdecode.measure.op_sweep import LIMIT
from fastdecode.measure.timing import random_prompt

SHAPES = ("Nemotron-H-8B", "Mistral-7B-v0.1")


def _verdict(error: float, limit: float) -> Row:
    return {"error": error, "limit": limit, "faults": "" if error <= limit else "too far from the reference"}


def _kernel(point: Point, setting: Setting) -> Row:
    return _verdict(point.case(Maker(setting.device, torch.bfloat16, setting.size(1, 64))).error("triton"), LIMIT)


def _step(shape: str, setting: Setting) -> Row:
    """Check that our logits in bf16 are no further from stock's in fp32 than stock's in bf16 are."""
    model = setting.model(shape, cut_down=True)
    stock = copy.deepcopy(model)
    fastdecode.patch(model, backend="triton", strict=True)
    steps, prompt = setting.size(12, 2), random_prompt(stock, 1, setting.size(300, 4))
    settings = {"max_new_tokens": steps, "do_sample": False}
    output = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **settings)
    if not model.generate(prompt, **settings).equal(output.sequences):
        return {"faults": "the text changes when the device picks the tokens"}
    with torch.no_grad():
        half = stock(output.sequences[:, :-1], use_cache=False).logits[0, -steps:]
        exact = stock.float()(output.sequences[:, :-1], use_cache=False).logits[0, -steps:]
    errors = [float((logits - exact).norm() / exact.norm()) for logits in (torch.cat(output.logits), half)]
    return _verdict(*errors)


def run(setting: Setting) -> Iterator[Row]:
    torch.manual_seed(0)
    attempts = [({"what": str(point)}, partial(_kernel, point, setting)) for point in POINTS]
    for shape in setting.size(SHAPES, SHAPES[:1]):
        attempts.append(({"what": f"the step of {shape}, one layer of each kind"}, partial(_step, shape, setting)))
    return setting.attempt_all(attempts)
