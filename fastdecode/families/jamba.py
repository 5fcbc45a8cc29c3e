"""Jamba: Mamba, or attention without positions, and then an MLP or a mixture of experts."""

from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _layer(layer: Any) -> tuple[Block, Block]:
    first, second, feed = layer.input_layernorm, layer.pre_ff_layernorm, layer.feed_forward
    mixer = parts.mamba(first, layer.mamba) if hasattr(layer, "mamba") else parts.attention(first, layer.self_attn)
    if not hasattr(feed, "experts"):
        return mixer, parts.gated_mlp(second, feed)
    return mixer, parts.moe(second, feed, feed.router, choices=feed.top_k, softmax=True, normalise=False)


def read(model: Any) -> Decoder:
    body = model.model
    return parts.decoder(body.embed_tokens, map(_layer, body.layers), body.final_layernorm, model.lm_head)
