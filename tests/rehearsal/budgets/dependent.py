"""Under dependent launch, no kernel touches memory before its wait. A prefetch changes no result, so it may.

A tiling that `preloads` is the one exception, and Nemotron-H-8B has none.
"""

import re
from collections.abc import Iterable, Iterator

import torch
import triton
import triton.language as tl

from fastdecode.blocks.decoder import Decoder
from fastdecode.kernels.common import wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.measure.present import Row
from tests.rehearsal import models
from tests.rehearsal.compiler import LIBRARY, Launch, compiling
from tests.rehearsal.compiler import faults as compiler_faults
from tests.rehearsal.launches import launch_all

_WAIT = re.compile(r"^\s*griddepcontrol\.wait", re.MULTILINE)
_BEFORE_THE_WAIT = {
    "loads": r"(?:ldu?\.(?!param|shared)|cp\.(?!async\.bulk\.prefetch))",
    "stores": r"(?:st\.(?!param|shared)|atom\.|red\.)",
    "branches or returns": r"(?:bra|brx|ret|exit)\b",
}


def _count(instruction: str, ptx: str) -> int:
    return len(re.findall(rf"(?:^|[;{{])\s*(?:@!?%?\w+\s+)?{instruction}", ptx, re.MULTILINE))


def _faults(each: Launch) -> list[str]:
    before, *after = _WAIT.split(each.ptx, maxsplit=1)
    if not after:
        return [f"{each.kernel} never waits"]
    found = [f"{what} before its wait" for what, pattern in _BEFORE_THE_WAIT.items() if _count(pattern, before)]
    if "griddepcontrol.launch_dependents" not in after[0]:
        found.append("never signals after its wait")
    if _count(r"ld\.global\S*\.nc", each.ptx):
        found.append("has a read-only load, which the assembler may move before the wait")
    return [f"{each.kernel} {fault}" for fault in found]


def _rows(launches: Iterable[Launch]) -> Iterator[Row]:
    """A row for each kernel, which covers all its variants."""
    variants: dict[str, list[Launch]] = {}
    for each in launches:
        variants.setdefault(each.kernel, []).append(each)
    variants.pop(LIBRARY, None)
    for kernel, found in variants.items():
        faults = [*compiler_faults(found), *(fault for each in found for fault in _faults(each))]
        yield {
            "kernel": kernel,
            "launches": len(found),
            "that wait": sum(bool(_WAIT.search(each.ptx)) for each in found),
            "that prefetch": sum(".prefetch." in each.ptx for each in found),
            "faults": "; ".join(dict.fromkeys(faults)),
        }


def step_rows(decoder: Decoder, batch: int, page_size: int = 0, target: str = "sm_90") -> Iterator[Row]:
    """The rows for the kernels of a decode step, greedy and sampled."""
    with compiling(target) as launches:
        launch_all(decoder, batch, tokens=1, page_size=page_size)
    return _rows(launches)


def rows() -> Iterator[Row]:
    return step_rows(models.unwritten_decoder(models.shallow("Nemotron-H-8B"), torch.bfloat16, "cpu"), batch=1)


@triton.jit
def hasty(x: tl.tensor, out: tl.tensor, rows: tl.tensor, DEPENDENT: tl.constexpr = False) -> None:
    if tl.program_id(0) >= rows:
        return
    tl.store(out, tl.load(x))
    wait_for_inputs(DEPENDENT)


def planted() -> list[str]:
    with compiling("sm_90") as launches:
        launch(hasty, (3,))(x=torch.empty(1), out=torch.empty(1), rows=2)
    return _faults(launches[0])
