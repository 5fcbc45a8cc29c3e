"""gpt-oss: attention with sinks, windowed in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.errors import Unsupported
from fastdecode.families import parts


def _layer(layer: Any, kind: str, config: Any) -> tuple[Block, Block]:
    attention = parts.attention(layer.input_layernorm, layer.self_attn, parts.window(config, kind))
    router, experts = layer.mlp.router, layer.mlp.experts
    if not experts.limit > 0:
        raise Unsupported(f"fastdecode needs a swiglu_limit above 0, got {experts.limit}")
    moe = parts.moe(
        layer.post_attention_layernorm, layer.mlp, router, choices=router.top_k, softmax=True, normalise=True
    )
    up_bias, down_bias = map(parts.tensor, (experts.gate_up_proj_bias, experts.down_proj_bias))
    return (
        replace(attention, sinks=parts.tensor(layer.self_attn.sinks)),
        replace(moe, limit=float(experts.limit), alpha=float(experts.alpha), up_bias=up_bias, down_bias=down_bias),
    )


def read(model: Any) -> Decoder:
    body, config = model.model, model.config
    layers = (_layer(layer, kind, config) for layer, kind in zip(body.layers, config.layer_types, strict=False))
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, parts.rotary(body.rotary_emb))
