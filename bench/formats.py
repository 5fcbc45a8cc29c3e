"""The layouts of downloaded checkpoints on this CPU, as multiples of bf16's speed at batch 1.

Every projection is packed, and the embedding and the head stay in bf16. A layout takes turns with bf16,
and the median of the rounds' ratios counts.

python bench/formats.py
"""

import statistics
from functools import partial
from typing import Any

import common
import torch
from torch import nn
from tqdm import tqdm

import fastdecode
from fastdecode.measure import present
from fastdecode.measure.shapes import SHAPES
from fastdecode.measure.timing import alternate, random_prompt, time_generate
from fastdecode.quantization import affine, grouped
from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.tensor import PackedTensor
from fastdecode.quantization.weight import Weight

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
    model = common.sharing_weights(model)
    for module in model.modules():
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            matrix = module.weight.detach()
            packed = PackedTensor.holding(random_weight(layout, matrix), tuple(matrix.shape), matrix.dtype)
            module.weight = nn.Parameter(packed, requires_grad=False)
    return model


def measure(plain: Any, layout: str, rounds: int) -> present.Row:
    models = {"ours": fastdecode.patch(in_layout(plain, layout), strict=True), "bf16": plain}
    prompt = random_prompt(plain, 1, PROMPT)
    for model in models.values():
        time_generate(model, prompt, 2)
    timings = alternate({name: partial(time_generate, model, prompt, NEW) for name, model in models.items()}, rounds)
    decode = [[timing.decode_rate for timing in each] for each in timings.values()]
    prefill = [[timing.prefill_rate for timing in each] for each in timings.values()]
    row = {"layout": layout, "decode tokens/s": statistics.median(decode[0])} | common.ratios(*decode, "decode / bf16")
    if target := TARGETS[layout]:
        row |= {"target": target, "met": "yes" if row["decode / bf16"] >= target else "no"}
    return row | common.ratios(*prefill, "prefill / bf16")


def main() -> None:
    parser = common.parser(__doc__, rounds=5, layouts=TARGETS)
    parser.add_argument("--shape", choices=SHAPES, default="hybrid-250m")
    options = parser.parse_args()
    plain = common.patched(options.shape)
    print(options.shape)
    common.print_tables([[measure(plain, layout, options.rounds) for layout in tqdm(options.layouts, leave=False)]])


if __name__ == "__main__":
    main()
