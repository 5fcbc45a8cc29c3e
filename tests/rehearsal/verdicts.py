"""Judges a model that has generated: its captured steps, and its tokens. The tests and the GPU report both use it."""

from typing import Any

import torch
from torch import Tensor

# How far a token may lie below stock's best, in standard deviations of the logits. A random token lies 3 to 4 below.
SHORTFALL_LIMIT = 0.25


def step_faults(explanation: Any, method: str, on_gpu: bool) -> list[str]:
    """What keeps the steps that `explain` lists from being the compiled Triton step."""
    steps = explanation.steps
    checks = {
        f"the backend is {explanation.backend}, not triton": explanation.backend == "triton",
        "no step was captured": bool(steps),
        f"a step was not captured by {method}": all(step.method == method for step in steps),
        "no replay of a CUDA graph was proved": not on_gpu or all(step.graph for step in steps),
        "a CUDA graph is claimed on a CPU": on_gpu or not any(step.graph for step in steps),
        "tokens were picked on the host": not explanation.picks.get("on the host"),
    }
    return [fault for fault, holds in checks.items() if not holds]


@torch.no_grad()
def shortfall(stock: Any, text: Tensor, new: int) -> float:
    """How far the worst new token's logit is below stock's best. Near ties rule out comparing the tokens."""
    logits = stock(text[:, :-1], use_cache=False).logits[0, -new:].float()
    chosen = logits.gather(1, text[0, -new:, None])[:, 0]
    return float(((logits.amax(1) - chosen) / logits.std(1)).max())
