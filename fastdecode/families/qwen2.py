"""Qwen2 and Ministral: Llama with a window on some layers. Qwen3 adds norms, which `parts.attention` finds."""

from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.families import llama


def read(model: Any) -> Decoder:
    config = model.config
    return llama.read(model, [config.sliding_window if "sliding" in kind else None for kind in config.layer_types])
