"""LFM2: a gated short convolution, or attention with normed queries and keys, and then a gated MLP."""

from typing import Any

from torch import nn

from fastdecode.blocks.base import Block, Source
from fastdecode.blocks.conv import ShortConv
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _mixer(layer: Any) -> Block:
    if layer.is_attention_layer:
        return parts.attention(layer.operator_norm, layer.self_attn)
    into, out = parts.projection(layer.conv.in_proj), parts.projection(layer.conv.out_proj)
    conv = parts.conv(layer.conv.conv, silu=False)
    return ShortConv(parts.norm(layer.operator_norm), into, conv, out, source=Source(layer.conv))


def _layer(layer: Any) -> tuple[Block, Block]:
    feed = layer.feed_forward
    return _mixer(layer), parts.mlp(layer.ffn_norm, [feed.w1, feed.w3], feed.w2, nn.SiLU(), gated=True, module=feed)


def read(model: Any) -> Decoder:
    body = model.model
    layers = map(_layer, body.layers[: model.config.num_hidden_layers])
    return parts.decoder(body.embed_tokens, layers, body.embedding_norm, model.lm_head, parts.rotary(body.rotary_emb))
