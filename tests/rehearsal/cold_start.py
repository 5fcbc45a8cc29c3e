"""The parts of a cold start that need no card, at Nemotron-H-8B's size and depth, with empty disk caches."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

from fastdecode import families
from fastdecode.engine.graphs.compiled import Programs
from fastdecode.engine.graphs.pools import GraphPool
from fastdecode.engine.steps import decode
from fastdecode.measure.present import Row
from fastdecode.measure.shapes import SHAPES, skeleton
from tests.rehearsal import compiler
from tests.rehearsal.launches import launch_all
from tests.rehearsal.models import unwritten_decoder
from tests.rehearsal.steps import Rig

SHAPE = "Nemotron-H-8B"
PROMPT = 128


def _seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def _kernels() -> Iterator[Row]:
    """Time the kernels' compilation, one at a time, so that the figure doesn't depend on the number of cores."""
    decoder = unwritten_decoder(SHAPES[SHAPE], torch.bfloat16, "cpu")
    seen: set[str] = set()
    for name, tokens in (("compile the prompt's kernels", PROMPT), ("compile the step's further kernels", 1)):
        times, compile_one = [], compiler.JITFunction._do_compile

        def timed(*arguments: object, compile_one: Callable[..., object] = compile_one, times: list = times) -> object:
            began = time.perf_counter()
            kernel = compile_one(*arguments)
            times.append(time.perf_counter() - began)
            return kernel

        with compiler.compiling("sm_90") as found, mock.patch.object(compiler.JITFunction, "_do_compile", timed):
            launch_all(decoder, 1, tokens)
        new = {launch.ptx for launch in found if launch.ptx} - seen
        seen |= new
        yield {"part": name, "seconds": sum(times), "kernels": len(new), "slowest, s": max(times)}


def _captures() -> Iterator[Row]:
    """The time in torch.compile: a capture's first call, less a later one. The launches are counted, and not run."""
    decoder, programs = unwritten_decoder(SHAPES[SHAPE], torch.bfloat16, "cpu"), Programs()
    for name, target in (("first capture", 3.0), ("second capture", 0.2), ("third capture", 0.2)):
        function = Rig(decoder, "triton").bound(decode)
        with compiler.counting():
            began = time.perf_counter()
            capture = programs.opaque(function, GraphPool(decoder.device))
            capture()
            first = time.perf_counter() - began
            eager = _seconds(capture)
        yield {"part": name, "seconds": first - eager, "target": target}
    yield {"part": "the Python of one eager step", "seconds": eager}


def parts() -> Iterator[Row]:
    model = skeleton(SHAPE, torch.bfloat16).to_empty(device="cpu")
    yield {"part": "read the model", "seconds": _seconds(partial(families.read, model))}
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        with mock.patch.dict(os.environ, caches):
            yield from _kernels()
            yield from _captures()
