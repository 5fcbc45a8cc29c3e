"""Bamba: Mamba2, or attention that rotates part of each head, and then a gated MLP."""

from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _layer(layer: Any) -> tuple[Block, Block]:
    before = layer.input_layernorm
    mixer = parts.mamba2(before, layer.mamba) if hasattr(layer, "mamba") else parts.attention(before, layer.self_attn)
    return mixer, parts.gated_mlp(layer.pre_ff_layernorm, layer.feed_forward)


def read(model: Any) -> Decoder:
    body = model.model
    positions = parts.rotary(body.rotary_emb)
    return parts.decoder(body.embed_tokens, map(_layer, body.layers), body.final_layernorm, model.lm_head, positions)
