"""Granite 4: Mamba2 or attention, then a shared MLP beside any experts, with multipliers throughout."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Block, Source
from fastdecode.blocks.decoder import Decoder
from fastdecode.families import parts


def _layer(layer: Any) -> tuple[Block, Block]:
    first, second, factor = layer.input_layernorm, layer.post_attention_layernorm, float(layer.residual_multiplier)
    mixer = parts.attention(first, layer.self_attn) if layer.mamba is None else parts.mamba2(first, layer.mamba)
    source = Source(layer.self_attn if layer.mamba is None else layer.mamba, output_scale=factor)
    mixer = replace(mixer, out=parts.scaled(mixer.out, factor), source=source)
    module = layer.shared_mlp
    mlp = parts.mlp(second, [module.input_linear], module.output_linear, module.activation, gated=True)
    mlp = replace(mlp, down=parts.scaled(mlp.down, factor), source=Source(module, output_scale=factor))
    if not layer.has_experts:
        return mixer, mlp
    sparse = layer.block_sparse_moe
    moe = parts.moe(
        second, sparse, sparse.router, choices=sparse.router.top_k, softmax=True, normalise=True, scale=factor
    )
    shared = mlp if mlp.up[0].outputs else None
    return mixer, replace(moe, shared=shared, holds_shared=False, source=Source(sparse, output_scale=factor))


def read(model: Any) -> Decoder:
    body = model.model
    return parts.decoder(
        embed=body.embed_tokens,
        layers=map(_layer, body.layers),
        last_norm=body.norm,
        head=model.lm_head,
        positions=None if body.rotary_emb is None else parts.rotary(body.rotary_emb),
        input_scale=float(body.embedding_multiplier),
        logit_scale=1 / model.config.logits_scaling,
    )
