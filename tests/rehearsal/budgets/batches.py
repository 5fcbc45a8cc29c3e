"""Batches above 16 rows: a Llama layer's launches, and the grids of products with packed weights."""

import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from fastdecode.kernels import linear_tiles, linear_unfused
from fastdecode.measure.present import Row
from fastdecode.quantization.formats import FORMATS
from tests.rehearsal import compiler, launches
from tests.rehearsal.models import shallow, unwritten_decoder
from tests.rehearsal.wrappers import triton_linear

LAYER_LAUNCHES = 9
PROCESSORS = compiler.TARGETS["sm_90"].processors
# The inputs, the outputs of each weight, and whether they are gated.
PROJECTIONS = {
    "Mistral-7B's Q, K and V": (4096, (4096, 1024, 1024), False),
    "Mistral-7B's attention output": (4096, (4096,), False),
    "Mistral-7B's gate and up": (4096, (14336, 14336), True),
    "Mistral-7B's down": (14336, (4096,), False),
    "Llama-3.2-1B's Q, K and V": (2048, (2048, 512, 512), False),
    "Llama-3.2-1B's attention output": (2048, (2048,), False),
    "Llama-3.2-1B's gate and up": (2048, (8192, 8192), True),
}


def _layer() -> Row:
    decoder = unwritten_decoder(shallow("Llama-3.2-1B"), torch.bfloat16, "cpu")
    counts, faults = launches.count(decoder, launches.LARGE_BATCH)
    total = sum(counts.values())
    if total > LAYER_LAUNCHES:
        faults.append(f"a Llama layer takes {total} launches, and the limit is {LAYER_LAUNCHES}")
    return {"case": f"a Llama layer at batch {launches.LARGE_BATCH}", "launches": total, "faults": "; ".join(faults)}


def _launches(name: str, tokens: int) -> list[compiler.Launch]:
    width, sizes, gated = PROJECTIONS[name]
    x = torch.empty(1, tokens, width, dtype=torch.bfloat16, device="meta")
    weights = [FORMATS["int4_64"].empty((size, width), "meta") for size in sizes]
    with compiler.counting() as found:
        triton_linear(x=x, weights=weights, dtype=x.dtype, gated=gated)
    return found


def _packed(name: str) -> Row:
    programs = min(math.prod(_launches(name, tokens)[0].grid) for tokens in (17, 64, 128, 129, 256))
    faults = [f"{name} in int4 gets {programs} programs, for {PROCESSORS} multiprocessors"] * (programs < PROCESSORS)
    if all(launch.kernel != compiler.LIBRARY for launch in _launches(name, 2048)):
        faults.append(f"{name} in int4 doesn't use cuBLAS for a long prompt")
    return {"case": f"{name}, int4", "fewest programs": programs, "faults": "; ".join(faults)}


def rows() -> Iterator[Row]:
    yield _layer()
    yield from map(_packed, PROJECTIONS)


def planted() -> list[str]:
    """The faults found when plain weights are not joined, and columns are not split."""

    def unsplit(*arguments: Any) -> linear_tiles.Tiles | None:
        return linear_tiles.tiles_for(*arguments)._replace(splits=1) if arguments[1][0].packed else None

    with mock.patch.object(linear_unfused, "tiles_for", unsplit):
        return [str(row["faults"]) for row in rows() if row["faults"]]
