"""Compiles each kernel, and some faulty ones, and prints the findings as JSON. It needs a process of its own."""

import json
import re

import torch
import triton
import triton.language as tl

from bench.rehearsal.compiler import LIBRARY, compiling, faults
from fastdecode.kernels.linear import linear
from tests.kernels.layers import Layers


@triton.jit
def misshapen(out):
    tl.store(out + tl.arange(0, 3), 0.0)


@triton.jit
def hoarding(out, x):
    offsets = tl.arange(0, 2048)
    tile = tl.load(x + offsets)
    tl.store(out + offsets, tile / tl.sum(tile))


@triton.jit
def deeply_staged(out, x, steps):
    offsets = tl.arange(0, 4096)
    total = tl.zeros((4096,), tl.float32)
    for step in tl.range(steps, num_stages=9):
        total += tl.load(x + step * 4096 + offsets)
    tl.store(out + offsets, total)


def every_kernel():
    Layers("Mistral-7B-v0.1", 1, 1).attention()
    Layers("Mistral-7B-v0.1", 8, 1).mlp()
    Layers("Mistral-7B-v0.1", 1, 300).attention()
    Layers("Nemotron-Nano-9B-v2", 1, 1).mamba2()
    Layers("Nemotron-Nano-9B-v2", 1, 300).mamba2()


def describe(launches):
    ours = [launch for launch in launches if launch.kernel != LIBRARY]
    return {
        "faults": faults(launches),
        "kernels": sorted({launch.kernel for launch in ours}),
        "streaming": sorted({launch.kernel for launch in ours if launch.wide_loads}),
        "not_streaming": sorted({launch.kernel for launch in ours if not launch.wide_loads}),
        "tensor_cores": sorted({launch.kernel for launch in ours if re.search(r"mma\.sync|wgmma", launch.ptx)}),
        "variants": len({launch.ptx for launch in ours}),
    }


def main():
    findings = {}
    for target in ("sm_80", "sm_90"):
        with compiling(target) as launches:
            every_kernel()
        findings[target] = describe(launches)

    with compiling("sm_90") as launches:
        Layers("smollm2-135m", 2, 1, torch.float32).attention()
        Layers("hybrid-250m", 1, 20, torch.float32).mamba2()
    findings["fp32"] = describe(launches)

    for name, sizes in {"one_size": [(300, 4096)], "many_sizes": [(300, 4096), (17, 4099), (512, 1 << 20)]}.items():
        with compiling("sm_90") as launches:
            for tokens, capacity in sizes:
                Layers("Mistral-7B-v0.1", 1, 1, capacity=capacity).attention()
                Layers("Mistral-7B-v0.1", 1, tokens, capacity=capacity).attention()
                Layers("Nemotron-Nano-9B-v2", 1, tokens).mamba2()
        findings[name] = describe(launches)

    with compiling("sm_120") as launches:
        x = torch.empty(1, 1, 255, dtype=torch.bfloat16)
        linear(x, [x[0].new_empty(8, 255)] * 3, [], None, None, 0.0, 1, False, "none", False, None, x.dtype)
        buffer = torch.empty(16)
        misshapen[(1,)](buffer)
        hoarding[(1, 70000)](buffer, buffer, num_warps=1, maxnreg=32)
        deeply_staged[(1,)](buffer, buffer, 100)
    findings["planted"] = describe(launches)
    print(json.dumps(findings))


if __name__ == "__main__":
    main()
