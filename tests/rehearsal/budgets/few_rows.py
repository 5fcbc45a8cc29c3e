"""A normalised projection of 2 to 16 rows: the length of its loop, with the norm in it and with the norm before it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from fastdecode.kernels import linear, tuning
from fastdecode.measure.present import Row
from fastdecode.quantization.plain import plain
from tests.rehearsal import compiler
from tests.rehearsal.machine_code import loops
from tests.rehearsal.wrappers import triton_linear

WIDTH = 4096
SIZES = (4096, 1024, 1024)  # Mistral-7B's Q, K and V
MOST_INSTRUCTIONS = {False: 400, True: 140}  # for 256 columns, by whether the norm comes first


def _measure(*, norm_first: bool, planted: dict[str, int] | None = None) -> Row:
    case = f"8 rows, norm {'first' if norm_first else 'in the loop'}"
    x = torch.empty(8, 1, WIDTH, device="meta")
    weights = [plain(x.new_empty((size, WIDTH), dtype=torch.bfloat16)) for size in SIZES]
    chosen = []

    def choose(key: object, candidates: Sequence[Any], *_: object) -> linear.Tiling:
        chosen.append(next(each for each in candidates if each.norm_first == norm_first)._replace(**planted or {}))
        return chosen[-1]

    with compiler.compiling("sm_90") as launches, mock.patch.object(tuning, "choose", choose):
        triton_linear(x=x, weights=weights, dtype=torch.bfloat16, norm_weight=weights[0].matrix[0])
    if faults := compiler.faults(launches):
        return {"case": case, "faults": "; ".join(faults)}
    instructions = max(loop.instructions for loop in loops(launches[-1])) * 256 // chosen[0].inputs
    programs = math.prod(launches[-1].grid)
    if instructions > (most := MOST_INSTRUCTIONS[norm_first]):
        faults.append(f"{case}: {instructions} instructions for 256 columns, and the limit is {most}")
    if programs < (processors := compiler.TARGETS["sm_90"].processors):
        faults.append(f"{case}: {programs} programs, for {processors} multiprocessors")
    return {
        "case": case,
        "instructions for 256 columns": instructions,
        "programs": programs,
        "faults": "; ".join(faults),
    }


def rows() -> Iterator[Row]:
    yield _measure(norm_first=False)
    yield _measure(norm_first=True)


def planted() -> list[str]:
    """The faults found when the norm stays in the loop, although it should come first."""
    row = _measure(norm_first=True, planted={"norm_first": False, "inputs": 128})
    return [fault for fault in str(row["faults"]).split("; ") if fault]
