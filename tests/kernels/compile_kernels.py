"""Compiles each kernel, and some faulty ones, and prints the findings as JSON. It needs a process of its own."""

import json
import re

import torch
import triton
import triton.language as tl

from bench.rehearsal import launches
from bench.rehearsal.compiler import LIBRARY, compiling, faults
from bench.rehearsal.models import shallow, unwritten_decoder
from fastdecode.kernels.linear import linear

HYBRID = "Nemotron-3-Nano-30B-A3B"
# Normalised projections of 8 rows that spill, on Triton 3.8 or 3.9, if their tile of x is 256 columns wide.
CROWDED = [
    ("sm_90", 4096, [4096, 1024, 1024]),
    ("sm_120", 2048, [2048, 512, 512]),
    ("sm_120", 4480, [15680]),
    ("sm_120", 1024, [6144, 2048, 16, 16]),
]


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


def launch(shape, batch, tokens, packing="plain", dtype=torch.bfloat16):
    launches.launch_all(unwritten_decoder(shallow(shape), dtype, "cpu", packing), batch, tokens)


def every_kernel():
    for shape, batch, tokens in [(HYBRID, 1, 1), (HYBRID, 1, 300), ("Qwen3.5-0.8B", 2, 1)]:
        launch(shape, batch, tokens)


def describe(found):
    ours = [launch for launch in found if launch.kernel != LIBRARY]
    return {
        "faults": faults(found),
        "kernels": sorted({launch.kernel for launch in ours}),
        "streaming": sorted({launch.kernel for launch in ours if launch.wide_loads}),
        "not_streaming": sorted({launch.kernel for launch in ours if not launch.wide_loads}),
        "tensor_cores": sorted({launch.kernel for launch in ours if re.search(r"mma\.sync|wgmma", launch.ptx)}),
        "registers": max(launch.registers for launch in ours),
        "variants": len({launch.ptx for launch in ours}),
    }


def main():
    findings = {}
    for target in ("sm_80", "sm_90"):
        with compiling(target) as found:
            every_kernel()
        findings[target] = describe(found)

    with compiling("sm_90") as found:
        launch("mamba2-130m", 1, 20, dtype=torch.float32)
        launch("smollm2-135m", 2, 1, dtype=torch.float32)
    findings["fp32"] = describe(found)

    crowded = []
    for target, width, sizes in CROWDED:
        x, weights = torch.empty(8, 1, width), [torch.empty(size, width, dtype=torch.bfloat16) for size in sizes]
        with compiling(target) as found:
            linear(x, weights, [], weights[0][0], None, 1e-5, 1, False, "none", False, None, torch.bfloat16)
        crowded += found
    findings["crowded"] = describe(crowded)

    with compiling("sm_120") as found:  # spills on Triton 3.8 with tiles of 128 tokens
        x, codes = torch.empty(1, 300, 4096, dtype=torch.bfloat16), torch.empty(1024, 2048, dtype=torch.uint8)
        tables = [torch.empty(1 << 16, dtype=torch.uint8), *map(torch.empty, (16, 256, 256, 1))]
        linear(x, [codes], [], None, None, 0.0, 1, False, "none", False, None, x.dtype, tables, "nested4")
    findings["looked_up"] = describe(found)

    for name, sizes in {"one_size": [(300, 4096)], "many_sizes": [(300, 4096), (290, 4099), (512, 1 << 20)]}.items():
        with compiling("sm_90") as found:
            for tokens, capacity in sizes:
                launches.CAPACITY = capacity
                launch("Nemotron-Nano-9B-v2", 1, 1)
                launch("Nemotron-Nano-9B-v2", 1, tokens)
        findings[name] = describe(found)

    with compiling("sm_120") as found:
        x = torch.empty(1, 1, 255, dtype=torch.bfloat16)
        linear(x, [x[0].new_empty(8, 255)] * 3, [], None, None, 0.0, 1, False, "none", False, None, x.dtype)
        buffer = torch.empty(16)
        misshapen[(1,)](buffer)
        hoarding[(1, 70000)](buffer, buffer, num_warps=1, maxnreg=32)
        deeply_staged[(1,)](buffer, buffer, 100)
    findings["planted"] = describe(found)
    print(json.dumps(findings))


if __name__ == "__main__":
    main()
