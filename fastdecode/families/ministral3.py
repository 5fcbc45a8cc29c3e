"""Ministral 3: Mistral, with queries that grow by steps past RoPE's original length."""

from dataclasses import replace
from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.families import mistral


def read(model: Any) -> Decoder:
    rope = model.config.rope_parameters
    growth = float(rope["llama_4_scaling_beta"]), int(rope["original_max_position_embeddings"])
    return replace(mistral.read(model), query_growth=growth if growth[0] else None)
