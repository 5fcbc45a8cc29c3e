"""Falcon: multi-query (7B), the new decoder architecture (40B), and ALiBi."""

import math
from typing import Any

import torch
from torch import Tensor

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.base import Source
from fastdecode.blocks.decoder import Decoder, Layer
from fastdecode.blocks.positions import Alibi
from fastdecode.families import parts


def _layer(layer: Any, config: Any) -> Layer:
    parallel = bool(config.new_decoder_architecture or config.parallel_attn)
    if config.new_decoder_architecture and config.num_ln_in_parallel_attn == 2:
        first, second = layer.ln_attn, layer.ln_mlp
    else:
        first = layer.input_layernorm
        second = first if parallel else layer.post_attention_layernorm
    module = layer.self_attention
    attention = Attention(
        norm=parts.norm(first),
        qkv=(parts.projection(module.query_key_value),),
        out=parts.projection(module.dense),
        heads=module.num_heads,
        kv_heads=module.num_kv_heads if config.new_decoder_architecture or config.multi_query else module.num_heads,
        head_dim=module.head_dim,
        scale=module.inv_norm_factor,
        interleaved=True,
        source=Source(module),
    )
    feed = layer.mlp
    mlp = parts.mlp(second, [feed.dense_h_to_4h], feed.dense_4h_to_h, feed.act, gated=False, module=feed)
    return Layer((attention, mlp), parallel=1 + parallel)


def _alibi(heads: int, head_dim: int) -> Alibi:
    from transformers.models.falcon.modeling_falcon import build_alibi_tensor

    def table(positions: int, device: torch.device) -> Tensor:
        """Stock's own biases. They aren't exactly linear in position, since it rounds each factor to bf16."""
        mask = torch.ones(1, positions, dtype=torch.long, device=device)
        return build_alibi_tensor(mask, heads, torch.float32)[:, 0] / math.sqrt(head_dim)

    return Alibi(heads, table)


def read(model: Any) -> Decoder:
    body, config = model.transformer, model.config
    positions = _alibi(body.num_heads, config.head_dim) if config.alibi else parts.rotary(body.rotary_emb)
    layers = (_layer(layer, config) for layer in body.h)
    return parts.decoder(body.word_embeddings, layers, body.ln_f, model.lm_head, positions)
