"""The published shapes, read into the product's own blocks, with tensors that hold no memory."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fastdecode import families
from fastdecode.blocks.decoder import Decoder, mapped
from fastdecode.blocks.moe import Router
from fastdecode.blocks.projection import Plain
from fastdecode.measure.shapes import SHAPES, skeleton
from fastdecode.ops.packing import GROUP_COLUMNS, NESTED_BLOCKS, padded_width

OWN = ("smollm2-135m", "hybrid-250m", "mistral-135m", "hybrid-moe-500m")
PUBLISHED = [shape for shape in SHAPES if shape not in OWN]
_TOY = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4}
_TOY_WHERE_PRESENT = {
    **dict.fromkeys(("intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"), 96),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "n_groups", "linear_num_key_heads"), 2),
    **dict.fromkeys(("mamba_num_heads", "mamba_n_heads", "num_heads", "n_routed_experts", "sliding_window"), 8),
    **dict.fromkeys(("head_dim", "mamba_head_dim", "mamba_d_head", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("ssm_state_size", "mamba_d_state", "state_size", "moe_intermediate_size"), 16),
    "linear_num_value_heads": 4,
    "mamba_d_ssm": 128,
}


def shallow(shape: str) -> dict[str, Any]:
    """The shape's settings, cut down to one layer of each kind."""
    settings = SHAPES[shape] | {"num_hidden_layers": 1}
    if pattern := settings.get("hybrid_override_pattern"):
        kinds = "".join(dict.fromkeys(pattern))
        return settings | {"hybrid_override_pattern": kinds, "num_hidden_layers": len(kinds)}
    mixed = ["sliding_attention", "full_attention"] if "sliding_window_pattern" in settings else []
    if types := list(dict.fromkeys(settings.get("layer_types", mixed))):
        return settings | {"layer_types": types, "num_hidden_layers": len(types)}
    return settings


def toy(shape: str) -> dict[str, Any]:
    """The same kinds of layer, narrow enough to run anywhere."""
    settings = shallow(shape) | _TOY
    return settings | {name: size for name, size in _TOY_WHERE_PRESENT.items() if settings.get(name)}


def _packed(plain: Plain, packing: str) -> Plain:
    rows, width = len(plain.weight), padded_width(plain.weight.shape[1])
    if packing in GROUP_COLUMNS:
        tables = [torch.empty(rows, width // GROUP_COLUMNS[packing], 2, dtype=torch.float16)]
    else:
        blocks, nested = rows * width // 64, packing == "nested4"
        tables = [torch.empty(blocks, dtype=torch.uint8 if nested else torch.float32), torch.empty(16)]
        tables += [torch.empty(-(-blocks // NESTED_BLOCKS)), torch.empty(256), torch.empty(1)] * nested
    codes = torch.empty(rows, width // (1 if packing == "int8" else 2), dtype=torch.uint8)
    return dataclasses.replace(plain, weight=codes, packing=packing, tables=tuple(tables))


def unwritten_decoder(settings: dict[str, Any], dtype: torch.dtype, device: str, packing: str = "plain") -> Decoder:
    """A decoder whose weights are never written, so a CPU lends it no pages. Under a fake mode they are fake."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        model = skeleton(settings, dtype).to_empty(device="cpu")
        model.tie_weights()
        for name, buffer in model.named_buffers():
            buffer.fill_(2.0 if name.endswith("embed_scale") else 0.0)
        decoder = families.read(model)
        if packing != "plain":
            packed = mapped(
                decoder, (Plain, Router), lambda part: _packed(part, packing) if isinstance(part, Plain) else part
            )
            decoder = packed if packing in GROUP_COLUMNS else dataclasses.replace(decoder, layers=packed.layers)

    def allocate(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    return dataclasses.replace(mapped(decoder, Tensor, allocate), device=torch.device(device))
