"""Mixtral and Qwen3's expert variant: Mistral with a mixture of experts in place of some or all MLPs."""

from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _layer(layer: Any, window: int | None) -> tuple[Block, Block]:
    attention = parts.attention(layer.input_layernorm, layer.self_attn, window)
    return attention, parts.mlp_or_experts(layer.post_attention_layernorm, layer.mlp)


def read(model: Any) -> Decoder:
    body, config = model.model, model.config
    layers = (_layer(layer, config.sliding_window) for layer in body.layers[: config.num_hidden_layers])
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, parts.rotary(body.rotary_emb))
