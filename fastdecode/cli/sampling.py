"""The flags that say how an answer's tokens are chosen, and how many."""

import argparse
from typing import Any

import torch

from fastdecode.cli import loading


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument("--max-new-tokens", type=loading.positive, default=max_new_tokens, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, help="sample at this temperature; default and 0: greedy")
    parser.add_argument("--top-k", type=loading.positive)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--min-p", type=float)
    parser.add_argument("--seed", type=int)


def arguments(options: argparse.Namespace, prompt: torch.Tensor) -> dict[str, Any]:
    """The keywords for `generate`."""
    given = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    chosen = {name: value for name, value in given.items() if value is not None and options.temperature != 0}
    limits = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": options.max_new_tokens}
    return {"do_sample": bool(chosen), **chosen, **limits}
