"""The flags that say how an answer's tokens are chosen."""

import argparse
from typing import Any

from fastdecode.cli import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=float, help="sample at this temperature; default and 0: greedy")
    parser.add_argument("--top-k", type=loading.positive)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--min-p", type=float)
    parser.add_argument("--seed", type=int)


def generate_arguments(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    chosen = {name: value for name, value in given.items() if value is not None and options.temperature != 0}
    return {"do_sample": bool(chosen), **chosen}
