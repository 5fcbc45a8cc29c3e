"""Mistral: Llama with a sliding window on every layer."""

from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.families import llama


def read(model: Any) -> Decoder:
    return llama.read(model, window=model.config.sliding_window)
