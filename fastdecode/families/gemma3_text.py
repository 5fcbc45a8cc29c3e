"""Gemma 3: Gemma 2 with normed queries and keys in place of the cap on scores, and a RoPE for each kind of layer."""

from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.families import gemma2, parts


def read(model: Any) -> Decoder:
    body, config = model.model, model.config
    kinds, positions = parts.rotaries(body.rotary_emb, config.layer_types)
    layers = (
        gemma2.blocks(layer, kind, config, rotation=kinds.index(kind))
        for layer, kind in zip(body.layers[: config.num_hidden_layers], config.layer_types, strict=False)
    )
    cap = float(config.final_logit_softcapping or 0)
    return parts.decoder(body.embed_tokens, layers, body.norm, model.lm_head, logit_cap=cap, **positions)
