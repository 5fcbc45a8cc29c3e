"""Zamba2: Mamba2 mixers, some of them fed by a shared transformer layer that has an adapter for each use."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.projection import Adapter, Plain, Projection
from fastdecode.blocks.shared_block import SharedBlock
from fastdecode.errors import Obstacle
from fastdecode.families import parts


def _adapted(base: Projection, pair: Any) -> Projection:
    down, up = map(parts.projection, pair)
    if not all(isinstance(part, Plain) and not part.weight.packed and not part.adapters for part in (down, up)):
        raise Obstacle("one of Zamba2's own adapters is quantised, hooked or wrapped")
    assert isinstance(down, Plain) and isinstance(up, Plain)
    return replace(base, adapters=(*base.adapters, Adapter(down=down.weight, up=up.weight)))


def _lists(shared: Any) -> list[Any]:
    """The adapters of the MLP, and then any of the queries, keys and values."""
    names = [f"linear_{name}_adapter_list" for name in "qkv" if shared.self_attn.config.use_shared_attention_adapter]
    return [shared.feed_forward.gate_up_proj_adapter_list, *(getattr(shared.self_attn, name) for name in names)]


def _block(layer: Any, index: int) -> Block:
    if not hasattr(layer, "shared_transformer"):
        return parts.mamba2(layer.input_layernorm, layer.mamba)
    shared, inner = layer.shared_transformer, layer.mamba_decoder
    feed = shared.feed_forward
    of_mlp, *of_qkv = (pairs[feed.layer_dic[index]] for pairs in _lists(shared))
    attention = parts.attention(shared.input_layernorm, shared.self_attn)
    mlp = parts.mlp(shared.pre_ff_layernorm, [feed.gate_up_proj], feed.down_proj, feed.act_fn, gated=True, module=feed)
    return SharedBlock(
        replace(attention, qkv=tuple(map(_adapted, attention.qkv, of_qkv)) or attention.qkv),
        replace(mlp, up=(_adapted(mlp.up[0], of_mlp),)),
        parts.projection(layer.linear),
        parts.mamba2(inner.input_layernorm, inner.mamba),
    )


def read(model: Any) -> Decoder:
    body = model.model
    layers = ([_block(layer, index)] for index, layer in enumerate(body.layers))
    positions = parts.rotary(body.rotary_emb) if model.config.use_mem_rope else None
    uses = enumerate(layer.shared_transformer for layer in body.layers if hasattr(layer, "shared_transformer"))
    unused = tuple(pair for use, shared in uses for pairs in _lists(shared) for pair in pairs if pair is not pairs[use])
    return parts.decoder(body.embed_tokens, layers, body.final_layernorm, model.lm_head, positions, unused=unused)
