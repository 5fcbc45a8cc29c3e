"""Nemotron-3-Nano: its step's launches, and the grids of its router and experts, for even choices and for equal."""

import math
from collections.abc import Iterator
from unittest import mock

import torch

from fastdecode.engine.steps import decode
from fastdecode.kernels import linear, matmul
from fastdecode.kernels.common import blocks
from fastdecode.measure.present import Row
from fastdecode.measure.shapes import SHAPES
from fastdecode.quantization.plain import plain
from tests.rehearsal import compiler
from tests.rehearsal.models import unwritten_decoder
from tests.rehearsal.steps import Rig
from tests.rehearsal.wrappers import triton_experts, triton_linear

WIDTH, INNER, COUNT, CHOICES = 2688, 1856, 128, 6
PROCESSORS = compiler.TARGETS["sm_90"].processors
PROMPT = 8192
PROMPT_TILE = 128 * 256
STEP_LAUNCHES = 260


@torch.no_grad()
def _step() -> Row:
    decoder = unwritten_decoder(SHAPES["Nemotron-3-Nano-30B-A3B"], torch.bfloat16, "cpu")
    with compiler.counting() as found:
        Rig(decoder, "triton").bound(decode)()
    fault = f"a step takes {len(found)} launches, and the limit is {STEP_LAUNCHES}" * (len(found) > STEP_LAUNCHES)
    return {"case": "a step of batch 1", "launches": len(found), "faults": fault}


def _router() -> Row:
    x, weight = torch.empty(8, 1, WIDTH, device="meta"), torch.empty(COUNT, WIDTH, device="meta")
    with compiler.counting() as found:
        triton_linear(x=x, weights=[plain(weight)], dtype=x.dtype)
    programs = math.prod(found[0].grid)
    fault = f"the router gets {programs} programs, for {PROCESSORS} multiprocessors" * (programs < PROCESSORS)
    return {"case": "the router, 8 tokens", "working programs": programs, "faults": fault}


def _experts(tokens: int, chosen: int) -> Row:
    """The first product, when the tokens' choices are spread over `chosen` experts."""
    case = f"{tokens} tokens on {chosen} experts"
    with torch.device("meta"):
        x, shares = torch.empty(1, tokens, WIDTH, dtype=torch.bfloat16), torch.empty(1, tokens, CHOICES)
    up, down = plain(x.new_empty(COUNT * INNER, WIDTH)), plain(x.new_empty(COUNT * WIDTH, INNER))
    with compiler.counting() as found:
        triton_experts(
            x=x, ids=shares.int(), shares=shares, up=up, down=down, count=COUNT, activation="relu2", gated=False
        )
    products = [launch for launch in found if launch.kernel == "matmul_tiles"]
    if not products:
        return {"case": case, "faults": f"with {case}, an expert is read again for each token"}
    with compiler.counting():  # for the tiles of its target
        height, outputs = matmul.tile_shape(
            x, stack=up, result=x.dtype, tokens=tokens, choices=CHOICES, count=COUNT, gated=False
        )
    lengths = (torch.arange(tokens * CHOICES) % chosen).bincount().tolist()
    working = sum(blocks(length, height) for length in lengths) * blocks(INNER, outputs)
    checks = (
        (working > math.prod(products[0].grid), f"the grid lacks a program for each of {working} tiles"),
        (working < PROCESSORS, f"{working} programs have work, for {PROCESSORS} multiprocessors"),
        (tokens == PROMPT and height * outputs < PROMPT_TILE, f"a tile is only {height} by {outputs}"),
    )
    faults = "; ".join(f"with {case}, {message}" for failed, message in checks if failed)
    return {"case": case, "working programs": working, "tile": f"{height} by {outputs}", "faults": faults}


def rows() -> Iterator[Row]:
    yield _step()
    yield _router()
    for tokens in (8, 64, PROMPT):
        for chosen in (min(COUNT, tokens * CHOICES), CHOICES):
            yield _experts(tokens, chosen)


def planted() -> list[str]:
    """The faults found with the router tiled like any projection, and one program for all of an expert's tokens."""
    with (
        mock.patch.object(linear, "MOST_OUTPUTS", 0),
        mock.patch.object(matmul, "tile_shape", lambda x, tokens, **_: (tokens, 256)),
    ):
        return [str(row["faults"]) for row in rows() if row["faults"]]
