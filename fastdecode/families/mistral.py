"""Mistral: Llama with a sliding window on every layer."""

from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.families import llama


def read(model: Any) -> Decoder:
    return llama.read(model, [model.config.sliding_window] * len(model.model.layers))
