"""Our error over stock's in half precision, on tiny random models: `python -m bench.accuracy`, from the checkout.

A seed draws the weights and two rows of text. A step's error is the norm of its logits' difference from those of the
fp32 oracle, which holds the same weights. For quantised weights, stock is the quantised model's ordinary forward.

Each seed gives two ratios: of the errors of the whole text, and of those of the median step. They part where rounding
changes a router's choice, which spoils a few steps, in stock's text or in ours.
"""

import argparse
import copy
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fastdecode
from fastdecode.measure import present
from fastdecode.native import library
from tests.models import CONFIGS, build, expected_logits, generate, prompts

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


def spread(ratios: Tensor) -> str:
    return " / ".join(f"{ratios.quantile(share):.2f}" for share in (0.5, 0.95, 1.0))


def summary(ours: Tensor, stock: Tensor) -> dict[str, str]:
    """Both: (seeds, steps) errors."""
    whole = ours.norm(dim=1) / stock.norm(dim=1)
    return {
        "whole text": spread(whole),
        "above 1": f"{(whole > 1).sum()} of {len(whole)}",
        "least": f"{whole.min():.2f}",
        "median step": spread(ours.median(1).values / stock.median(1).values),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=["qwen3_5_text", "qwen3_next", "llama"])
    parser.add_argument("--weights", nargs="+", choices=["plain", "int8", "int4"], default=["plain", "int4"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--variants", nargs="+", choices=library.variants(), default=library.variants())
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1, got {options.seeds}")
    torch.set_num_threads(1)
    dtype, rows = getattr(torch, options.dtype), []
    for name in options.models:
        for weights in options.weights:
            by_seed = [errors(name, weights, dtype, seed, options.variants) for seed in range(options.seeds)]
            stock, *ours = torch.stack(by_seed, dim=1)
            for variant, own in zip(options.variants, ours, strict=True):
                rows.append({"model": name, "weights": weights, "instructions": variant} | summary(own, stock))
    print("Our error over stock's: the median / 95th percentile / worst of the seeds.")
    print(present.table(rows))


if __name__ == "__main__":
    main()
