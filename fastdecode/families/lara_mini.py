"""Lara Mini: Gated DeltaNet, windowed attention with RoPE or full attention without, and then a mixture of experts."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _mixer(layer: Any, window: int | None) -> Block:
    if hasattr(layer, "linear_attn"):
        return parts.delta_net(layer.input_layernorm, layer.linear_attn)
    return replace(parts.attention(layer.input_layernorm, layer.self_attn, window), rotation=0 if window else None)


def read(model: Any) -> Decoder:
    body, config = model.model, model.config
    layers = (
        (_mixer(layer, parts.window(config, kind)), parts.mlp_or_experts(layer.post_attention_layernorm, layer.mlp))
        for layer, kind in zip(body.layers[: config.num_hidden_layers], config.layer_types, strict=False)
    )
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, parts.rotary(body.rotary_emb))
