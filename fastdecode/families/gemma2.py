"""Gemma 2: a norm on either side of each block, a window on some layers, and soft caps."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def blocks(layer: Any, kind: str, config: Any, **attending: Any) -> tuple[Block, Block]:
    attention = parts.attention(layer.input_layernorm, layer.self_attn, parts.window(config, kind))
    mlp = parts.gated_mlp(layer.pre_feedforward_layernorm, layer.mlp)
    return (
        replace(attention, last_norm=parts.norm(layer.post_attention_layernorm), **attending),
        replace(mlp, last_norm=parts.norm(layer.post_feedforward_layernorm)),
    )


def read(model: Any) -> Decoder:
    body, config = model.model, model.config
    capped = config._attn_implementation != "sdpa"  # stock's sdpa skips the cap, and results must match stock's
    layers = (
        blocks(layer, kind, config, cap=float(capped and (layer.self_attn.attn_logit_softcapping or 0)))
        for layer, kind in zip(body.layers[: config.num_hidden_layers], config.layer_types, strict=False)
    )
    positions, cap = parts.rotary(body.rotary_emb), float(config.final_logit_softcapping or 0)
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, positions, logit_cap=cap)
