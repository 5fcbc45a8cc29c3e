"""Phi-3: Mistral with fused projections."""

from typing import Any

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.base import Block, Source
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _layer(layer: Any, config: Any) -> tuple[Block, Block]:
    module, mlp = layer.self_attn, layer.mlp
    attention = Attention(
        norm=parts.norm(layer.input_layernorm),
        qkv=(parts.projection(module.qkv_proj),),
        out=parts.projection(module.o_proj),
        heads=module.config.num_attention_heads,
        kv_heads=module.num_key_value_heads,
        head_dim=module.head_dim,
        scale=module.scaling,
        window=config.sliding_window,
        source=Source(module),
    )
    before = layer.post_attention_layernorm
    return attention, parts.mlp(before, [mlp.gate_up_proj], mlp.down_proj, mlp.activation_fn, gated=True, module=mlp)


def read(model: Any) -> Decoder:
    body, config = model.model, model.config
    layers = (_layer(layer, config) for layer in body.layers[: config.num_hidden_layers])
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, parts.rotary(body.rotary_emb))
