"""Falcon-H1: Mamba2 and attention side by side, then a gated MLP, with multipliers throughout."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Source
from fastdecode.blocks.decoder import Decoder, Layer
from fastdecode.families import parts
from fastdecode.families.parts import scaled


def _layer(layer: Any) -> Layer:
    before, mixer, feed = layer.input_layernorm, layer.mamba, layer.feed_forward
    mamba = parts.mamba2(before, mixer, normed=mixer.mamba_rms_norm)
    mamba = replace(
        mamba,
        norm=parts.norm(before, factor=mixer.ssm_in_multiplier),
        gains=parts.tensor(mixer.mup_vector).flatten(),
        out=scaled(mamba.out, layer.ssm_out_multiplier),
        source=Source(mixer, float(mixer.ssm_in_multiplier), float(layer.ssm_out_multiplier)),
    )
    attention = parts.attention(before, layer.self_attn)
    q, k, v = attention.qkv
    attention = replace(
        attention,
        norm=parts.norm(before, factor=layer.attention_in_multiplier),
        qkv=(q, scaled(k, layer.self_attn.key_multiplier), v),
        out=scaled(attention.out, layer.attn_out_multiplier),
        source=Source(layer.self_attn, output_scale=float(layer.attn_out_multiplier)),
    )
    mlp = parts.gated_mlp(layer.pre_ff_layernorm, feed)
    gate, up = mlp.up
    mlp = replace(mlp, up=(scaled(gate, feed.gate_multiplier), up), down=scaled(mlp.down, feed.down_multiplier))
    return Layer((mamba, attention, mlp), parallel=2)


def read(model: Any) -> Decoder:
    body = model.model
    return parts.decoder(
        embed=body.embed_tokens,
        layers=map(_layer, body.layers),
        last_norm=body.final_layernorm,
        head=model.lm_head,
        positions=parts.rotary(body.rotary_emb),
        embedding_scale=body.embedding_multiplier,
        logit_scale=body.lm_head_multiplier,
    )
