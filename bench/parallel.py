"""What each rank holds and sends for one token under tensor parallelism, worked out from shapes. It times nothing.

python bench/parallel.py
"""

import math
from typing import Any

import torch

from fastdecode import families
from fastdecode.checkpoints.split_plan import SplitPlan
from fastdecode.measure import present
from fastdecode.measure.shapes import SHAPES, skeleton

CONTEXT = 4096
BANDWIDTH = 3.35e12  # an H100's, in bytes a second
# From NVIDIA's paper. Only the number of each kind of layer matters here, and not their order.
NEMOTRON_56B = SHAPES["Nemotron-H-8B"] | {"hidden_size": 8192, "intermediate_size": 32768, "num_attention_heads": 64}
NEMOTRON_56B |= {"mamba_num_heads": 256, "ssm_state_size": 256, "num_hidden_layers": 118}
NEMOTRON_56B |= {"hybrid_override_pattern": "M-" * 54 + "*" * 10}


def row(name: str, settings: dict[str, Any], ranks: int) -> present.Row:
    model = skeleton(settings, torch.bfloat16)
    decoder = families.READERS[model.config.model_type](model)
    plan = SplitPlan(model, decoder, rank=0, size=ranks, grains=lambda _: 1)
    plan.check()
    held = {
        key: 2 * math.prod(plan.cuts[key].shape(each.shape) if key in plan.cuts else each.shape)
        for key, each in model.named_parameters()
    }
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    looked_up = 0 if embedding is head else embedding.nbytes // ranks
    layout = decoder.layout()
    moved = sum(held.values()) - looked_up + (layout.state_bytes(CONTEXT) + layout.state_bytes(0)) // ranks
    reduces = 1 + sum(len(layer.blocks) for layer in decoder.layers)
    sent = (2 * reduces * 4 * decoder.width + 4 * layout.vocabulary) * (ranks - 1) / ranks  # by rings
    return {
        "model": name,
        "cards": ranks,
        "weights, GB": sum(held.values()) / 1e9,
        "state, MB": layout.state_bytes(CONTEXT) / ranks / 1e6,
        "memory traffic, GB": moved / 1e9,
        "at 3.35 TB/s, ms": moved / BANDWIDTH * 1e3,
        "all-reduces": reduces,
        "KB in each": 4 * decoder.width / 1e3,
        "all-gather, KB": 4 * layout.vocabulary / 1e3,
        "sent, MB": sent / 1e6,
    }


if __name__ == "__main__":
    models = {"Falcon-40B": SHAPES["Falcon-40B"], "Nemotron-H-56B": NEMOTRON_56B}
    print(present.table([row(name, settings, ranks) for name, settings in models.items() for ranks in (2, 4, 8)]))
