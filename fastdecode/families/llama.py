"""Llama: attention with RoPE, then a gated MLP."""

from typing import Any

from fastdecode.blocks.decoder import Decoder, Layer
from fastdecode.blocks.mlp import Mlp
from fastdecode.families import parts


def read(model: Any, window: int | None = None) -> Decoder:
    body = model.model
    dtype = parts.working_dtype(body.embed_tokens)

    def layer(module: Any) -> Layer:
        mlp = Mlp(
            norm=parts.norm(module.post_attention_layernorm),
            gate=parts.projection(module.mlp.gate_proj, dtype),
            up=parts.projection(module.mlp.up_proj, dtype),
            down=parts.projection(module.mlp.down_proj, dtype),
            activation=parts.activation(module.mlp.act_fn),
        )
        return Layer((parts.attention(module.input_layernorm, module.self_attn, dtype, window), mlp))

    return Decoder(
        embedding=parts.embedding(body.embed_tokens),
        layers=tuple(map(layer, body.layers[: model.config.num_hidden_layers])),
        norm=parts.norm(body.norm),
        head=parts.projection(model.lm_head, dtype),
        positions=parts.rotary(body.rotary_emb),
    )
