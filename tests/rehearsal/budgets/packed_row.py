"""One row times a packed weight: the instructions and barriers that the loop spends on each weight."""

import re
from collections.abc import Iterator
from unittest import mock

import torch

from fastdecode.kernels import linear
from fastdecode.measure.present import Row
from fastdecode.quantization.formats import FORMATS
from tests.rehearsal import compiler
from tests.rehearsal.machine_code import loops
from tests.rehearsal.wrappers import triton_linear

WIDTH = 4096
# For each format: the weights in 16 bytes, the most instructions a weight, and the most barriers for 256 weights.
LIMITS = {"int4": (32, 5.0, 20), "int4_64": (32, 5.0, 20), "int8": (16, 5.5, 24), "table4": (32, 8.5, 36)}
LIMITS |= {"zero4/128": (32, 5.0, 20), "zero8/row": (16, 5.5, 24), "fp8/128": (16, 5.7, 20), "fp4": (32, 5.5, 20)}


def _measure(name: str) -> Row:
    """Count one thread's instructions in Mistral-7B's normalised Q projection."""
    in_load, most_instructions, most_barriers = LIMITS[name]
    x = torch.empty(1, 1, WIDTH, dtype=torch.bfloat16, device="meta")
    with compiler.compiling("sm_90") as launches:
        triton_linear(x=x, weights=[FORMATS[name].empty((WIDTH, WIDTH), "meta")], dtype=x.dtype, norm_weight=x[0, 0])
    if faults := compiler.faults(launches):
        return {"case": f"one row, {name}", "faults": "; ".join(faults)}
    (launch,) = launches
    loop = max(loops(launch), key=lambda each: each.instructions)
    weights = launch.wide_loads * in_load
    instructions, barriers = loop.instructions / weights, 256 * loop.barriers / weights
    if instructions > most_instructions:
        faults.append(f"{name} takes {instructions:.1f} instructions a weight, and the limit is {most_instructions}")
    if barriers > most_barriers:
        faults.append(f"{name} takes {barriers:.0f} barriers for 256 weights, and the limit is {most_barriers}")
    if re.search(r"\bF(MUL|FMA)\.FTZ", loop.text):
        faults.append(f"{name} flushes subnormal numbers to zero, and small FP8 and FP4 codes are read as such")
    return {
        "case": f"one row, {name}",
        "instructions a weight": round(instructions, 1),
        "barriers for 256 weights": round(barriers),
        "faults": "; ".join(faults),
    }


def rows() -> Iterator[Row]:
    yield from map(_measure, LIMITS)


def planted() -> list[str]:
    """The faults found when the product unpacks each weight, as it does for widths that don't suit whole words."""
    with mock.patch.object(linear, "word_tilings", return_value=()):
        return [fault for fault in str(_measure("int4")["faults"]).split("; ") if fault]
