"""Microbenchmarks of each op, on whichever device is there: pytest bench/ops"""

import functools

import pytest
import torch

from bench.cases import CASES, Maker
from fastdecode.measure.bandwidth import read_bandwidth
from fastdecode.ops.registry import choose_backend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ceiling = functools.cache(lambda: read_bandwidth(DEVICE))


def replayed(call):
    """On a GPU the call is replayed from a graph, 20 times for each wait, which leaves Python out."""
    if DEVICE.type == "cpu":
        return call, 1
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            call()
    return lambda: (graph.replay(), torch.cuda.synchronize()), 20


@pytest.mark.parametrize("system", ["fastdecode", "reference", "peer"])
@pytest.mark.parametrize("name", CASES)
def test_op(name, system, benchmark, record_property):
    shrink = 16 if benchmark.disabled else 1
    case = CASES[name](Maker(DEVICE, torch.float32 if DEVICE.type == "cpu" else torch.bfloat16, shrink))
    if system == "peer" and case.peer is None:
        pytest.skip("mamba_ssm or flash-attn is not installed, or has no such op")
    backend = choose_backend("auto", DEVICE) if system == "fastdecode" else "reference"
    if system == "fastdecode":  # a kernel is timed only once it is right
        assert case.error(backend) < 0.02
    call, repeats = replayed(case.peer if system == "peer" else functools.partial(case.call, backend))
    benchmark.group = name
    benchmark(call)
    if not benchmark.disabled:
        seconds = benchmark.stats["median"] / repeats
        rate = case.moved / seconds
        benchmark.extra_info.update({"µs": seconds * 1e6, "GB/s": rate / 1e9, "% of bandwidth": 100 * rate / ceiling()})
        record_property("row", {"op": name, "system": system, **benchmark.extra_info})
