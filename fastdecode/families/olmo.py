"""OLMo 2 and 3: a norm after each block and none before it, and norms over all queries and all keys.

OLMo 3 adds windows and a RoPE for each kind of layer. Most layers of OLMo Hybrid are Gated DeltaNet, normed before.
"""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _layer(layer: Any, window: int | None = None, rotation: int = 0) -> tuple[Block, Block]:
    if hasattr(layer, "linear_attn"):
        mixer = parts.delta_net(layer.input_layernorm, layer.linear_attn)
        return mixer, parts.gated_mlp(layer.post_attention_layernorm, layer.mlp)
    attention = parts.attention(None, layer.self_attn, window, norms_each_head=False)
    return (
        replace(attention, last_norm=parts.norm(layer.post_attention_layernorm), rotation=rotation),
        replace(parts.gated_mlp(None, layer.mlp), last_norm=parts.norm(layer.post_feedforward_layernorm)),
    )


def read(model: Any) -> Decoder:
    body = model.model
    layers = map(_layer, body.layers[: model.config.num_hidden_layers])
    positions = None if body.rotary_emb is None else parts.rotary(body.rotary_emb)
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, positions)


def read_third(model: Any) -> Decoder:
    body, config = model.model, model.config
    kinds, positions = parts.rotaries(body.rotary_emb, config.layer_types)
    layers = (
        _layer(layer, parts.window(config, kind), kinds.index(kind))
        for layer, kind in zip(body.layers[: config.num_hidden_layers], config.layer_types, strict=False)
    )
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, **positions)
