"""The errors of stock's logits and of ours in half precision, against an fp32 oracle with the same weights."""

import copy
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fastdecode
from fastdecode.native import library
from tests.models import build, expected_logits, generate, prompts

STEPS = 16


def logits_along(model: Any, batch: dict[str, Tensor], text: Tensor) -> Tensor:
    """(batch, STEPS, vocabulary): the logits of `generate` when it is made to write `text`."""

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, text[:, ids.shape[1], None], 0.0)

    return torch.stack(generate(model, batch, STEPS, output_logits=True, logits_processor=[force]).logits, dim=1)


def errors(name: str, weights: str, dtype: torch.dtype, seed: int, variants: Sequence[str]) -> Tensor:
    """(1 + variants, steps): stock's errors and then each instruction set's, for the steps of both rows."""
    half, batch = build(name, seed).to(dtype), prompts(20, 3, seed=seed)
    if weights != "plain":
        fastdecode.quantize(half, weights)
    text = torch.cat([batch["input_ids"], prompts(STEPS, STEPS, seed=-1 - seed)["input_ids"]], dim=1)
    expected = expected_logits(copy.deepcopy(half).float(), text, batch["attention_mask"])
    found = [expected_logits(half, text, batch["attention_mask"])]
    for variant in variants:
        with mock.patch.dict(os.environ, {library.OVERRIDE: variant}):
            model = fastdecode.patch(copy.deepcopy(half), backend="native", strict=True)
            found.append(logits_along(model, batch, text))
    return (torch.stack(found) - expected).norm(dim=-1).flatten(1)
