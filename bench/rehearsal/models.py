"""The published shapes, read into the product's own blocks, with tensors that hold no memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdecode import families
from fastdecode.blocks.decoder import Decoder
from fastdecode.measure.shapes import SHAPES, skeleton

_TOY = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4}
_TOY_WHERE_PRESENT = {
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "num_kv_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "sliding_window": 8,
}


def shallow(shape: str) -> dict[str, Any]:
    """The shape's settings, cut down to one layer of each kind."""
    settings = SHAPES[shape] | {"num_hidden_layers": 1}
    if pattern := settings.get("hybrid_override_pattern"):
        kinds = "".join(dict.fromkeys(pattern))
        settings |= {"hybrid_override_pattern": kinds, "num_hidden_layers": len(kinds)}
    return settings


def toy(shape: str) -> dict[str, Any]:
    """The same kinds of layer, narrow enough to run anywhere."""
    settings = shallow(shape) | _TOY
    return settings | {name: size for name, size in _TOY_WHERE_PRESENT.items() if settings.get(name)}


def _map_tensors(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: _map_tensors(getattr(value, field.name), convert) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **parts)
    return tuple(_map_tensors(item, convert) for item in value) if isinstance(value, tuple) else value


def unwritten_decoder(settings: dict[str, Any], dtype: torch.dtype, device: str) -> Decoder:
    """A decoder whose weights are never written, so a CPU lends it no pages. Under a fake mode they are fake."""
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        model = skeleton(settings, dtype).to_empty(device="cpu")
        model.tie_weights()
        decoder = families.read(model)

    def allocate(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    return _map_tensors(decoder, allocate)
