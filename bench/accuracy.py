"""Our error over stock's in half precision, on tiny random models: `python -m bench.accuracy`, from the checkout.

A seed draws the weights and two rows of text. A step's error is the norm of its logits' difference from those of the
fp32 oracle, which holds the same weights. For quantised weights, stock is the quantised model's ordinary forward.

Each seed gives two ratios: of the errors of the whole text, and of those of the median step. They part where rounding
changes a router's choice, which spoils a few steps, in stock's text or in ours.
"""

import argparse

import torch
from torch import Tensor

from fastdecode.measure import present
from fastdecode.native import library
from tests.accuracy import errors
from tests.models import CONFIGS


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
