"""LFM2: a gated short convolution, or attention with normed queries and keys, and then a gated MLP or experts.

LFM3 adds windows, a gate on each head's result, and a norm after each block.
"""

from dataclasses import replace
from typing import Any

from torch import nn

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.base import Block, Source
from fastdecode.blocks.conv import ShortConv
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.mlp import Mlp
from fastdecode.families import parts


def _mixer(layer: Any, window: int | None = None) -> Attention | ShortConv:
    if layer.is_attention_layer:
        return parts.attention(layer.operator_norm, layer.self_attn, window)
    into, out = parts.projection(layer.conv.in_proj), parts.projection(layer.conv.out_proj)
    conv = parts.conv(layer.conv.conv, silu=False)
    return ShortConv(parts.norm(layer.operator_norm), into, conv, out, source=Source(layer.conv))


def _mlp(before: Any, module: Any) -> Mlp:
    return parts.mlp(before, [module.w1, module.w3], module.w2, nn.SiLU(), gated=True, module=module)


def _feed_forward(before: Any, module: Any) -> Block:
    if not hasattr(module, "experts"):
        return _mlp(before, module)
    router = module.gate
    routing = {
        "choices": router.top_k,
        "normalise": router.norm_topk_prob,
        "scale": float(router.routed_scaling_factor),
    }
    bias = parts.tensor(module.expert_bias) if module.use_expert_bias else None
    return parts.moe(before, module, router, softmax=False, bias=bias, eps=1e-6, **routing)


def read(model: Any) -> Decoder:
    body = model.model
    layers = (
        (_mixer(layer), _feed_forward(layer.ffn_norm, layer.feed_forward))
        for layer in body.layers[: model.config.num_hidden_layers]
    )
    positions = parts.rotary(body.rotary_emb if hasattr(body, "rotary_emb") else body.pos_emb)
    return parts.decoder(body.embed_tokens, layers, body.embedding_norm, model.lm_head, positions)


def read_third(model: Any) -> Decoder:
    body, config = model.model, model.config
    kinds, positions = parts.rotaries(body.rotary_emb, body.rotary_emb.layer_types)

    def blocks(layer: Any, kind: str) -> tuple[Block, Block]:
        mixer, after = _mixer(layer, parts.window(config, kind)), (layer.post_operator_norm, layer.post_ffn_norm)
        if isinstance(mixer, Attention):
            gates = () if layer.self_attn.g_proj is None else (parts.projection(layer.self_attn.g_proj),)
            mixer = replace(mixer, qkv=mixer.qkv + gates, head_gates=bool(gates), rotation=kinds.index(kind))
        first, second = (None if type(norm) is nn.Identity else parts.norm(norm) for norm in after)
        return replace(mixer, last_norm=first), replace(_mlp(layer.ffn_norm, layer.feed_forward), last_norm=second)

    layers = map(blocks, body.layers[: config.num_hidden_layers], config.layer_types)
    return parts.decoder(body.embed_tokens, layers, body.embedding_norm, model.lm_head, **positions)
