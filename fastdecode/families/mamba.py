"""Mamba and Falcon-Mamba: nothing but Mamba mixers."""

from collections.abc import Callable
from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def read(model: Any, mixer: Callable[[Any, Any], Block] = parts.mamba) -> Decoder:
    body = model.backbone
    layers = ([mixer(layer.norm, layer.mixer)] for layer in body.layers)
    return parts.decoder(body.embeddings, layers, body.norm_f, model.lm_head)
