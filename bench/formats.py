"""The layouts of downloaded checkpoints on this CPU, as multiples of bf16's speed at batch 1.

Every projection is packed, and the embedding and the head stay in bf16. In each round a layout runs right after bf16,
and the median of the rounds' ratios counts.

python bench/formats.py
"""

import argparse
import copy
import statistics
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

import fastdecode
from fastdecode.measure import present
from fastdecode.measure.shapes import SHAPES, random_model
from fastdecode.measure.timing import random_prompt, time_generate
from fastdecode.quantization import affine, grouped
from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.tensor import PackedTensor
from fastdecode.quantization.weight import Weight

CPU = torch.device("cpu")
PROMPT, NEW = 128, 32
ORDERED = "+order"
TARGETS: dict[str, float | None] = {  # for decode. `quantize`'s own two formats are there for comparison.
    **dict.fromkeys(["fp8/row", "fp8/128", "zero8/row", "zero8/128"], 1.3),
    **dict.fromkeys(["fp4", "zero4/128", "zero4/32", f"zero4/128{ORDERED}"], 1.6),
    **dict.fromkeys(["int8", "int4_64"]),
}


def random_weight(layout: str, matrix: torch.Tensor) -> Weight:
    """A weight of `matrix`'s shape, with values of about its size."""
    if layout in affine.BY_NAME:
        return affine.BY_NAME[layout].quantize(matrix)
    outputs, inputs = matrix.shape
    weight, size = FORMATS[layout.removesuffix(ORDERED)].empty((outputs, inputs)), float(matrix[0].float().std())
    weight["codes"].view(torch.int64).random_(-(2**63), None)
    packing, scales = weight.format.packing, weight["scales"]
    if packing == "fp8":
        weight["codes"].bitwise_and_(254)  # no NaN
        scales.fill_(size / 100)
    elif packing == "fp4":
        scales.random_(96, 127)
        weight["outer_scales"].fill_(size / 500)
    else:
        middle = 8 if packing == "zero4" else 128
        scales.copy_(grouped.with_zeros(torch.full_like(scales, 2 * size / middle), middle))
    if not layout.endswith(ORDERED):
        return weight
    # Projections of one input share their order, as they do in GPTQ.
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return weight.format.weight(weight.shape, **weight.named_tensors() | {"order": order[None]})


def in_layout(model: Any, layout: str) -> Any:
    model = copy.deepcopy(model, memo={id(weight): weight for weight in model.parameters()})
    for module in model.modules():
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            matrix = module.weight.detach()
            packed = PackedTensor.holding(random_weight(layout, matrix), tuple(matrix.shape), matrix.dtype)
            module.weight = nn.Parameter(packed, requires_grad=False)
    return model


def measure(plain: Any, layout: str, rounds: int) -> present.Row:
    packed, prompt = fastdecode.patch(in_layout(plain, layout), strict=True), random_prompt(plain, 1, PROMPT)
    for model in (plain, packed):
        time_generate(model, prompt, 2)
    pairs = [(time_generate(plain, prompt, NEW), time_generate(packed, prompt, NEW)) for _ in range(rounds)]
    decode, target = statistics.median(ours.decode_rate / base.decode_rate for base, ours in pairs), TARGETS[layout]
    return {
        "layout": layout,
        "decode tokens/s": statistics.median(ours.decode_rate for _, ours in pairs),
        "decode / bf16": decode,
        "target": target,
        "met": target and ("yes" if decode >= target else "no"),
        "prefill / bf16": statistics.median(ours.prefill_rate / base.prefill_rate for base, ours in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="hybrid-250m")
    parser.add_argument("--layouts", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    plain = fastdecode.patch(random_model(options.shape, torch.bfloat16, CPU), strict=True)
    rows = [measure(plain, layout, options.rounds) for layout in tqdm(options.layouts, leave=False)]
    print(f"{present.machine(CPU)}; {options.shape}\n\n{present.table(rows)}")


if __name__ == "__main__":
    main()
