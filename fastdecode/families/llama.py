"""Llama: attention with RoPE, then a gated MLP."""

from collections.abc import Sequence
from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def read(model: Any, windows: Sequence[int | None] | None = None) -> Decoder:
    body = model.model
    layers = (
        (
            parts.attention(layer.input_layernorm, layer.self_attn, windows[index] if windows else None),
            parts.gated_mlp(layer.post_attention_layernorm, layer.mlp),
        )
        for index, layer in enumerate(body.layers[: model.config.num_hidden_layers])
    )
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, parts.rotary(body.rotary_emb))
