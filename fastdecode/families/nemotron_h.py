"""NemotronH: each layer is one of Mamba2, attention without positions, or an ungated MLP."""

from typing import Any

import torch

from fastdecode.blocks.base import Block
from fastdecode.blocks.decoder import Decoder, Layer
from fastdecode.blocks.mamba2 import Mamba2
from fastdecode.blocks.mlp import Mlp
from fastdecode.errors import Unsupported
from fastdecode.families import parts


def _mamba2(before: Any, mixer: Any, dtype: torch.dtype) -> Mamba2:
    if mixer.activation not in ("silu", "swish"):
        raise Unsupported(f"fastdecode does not support mamba_hidden_act={mixer.activation!r}, only 'silu'")
    low, high = mixer.time_step_limit
    return Mamba2(
        norm=parts.norm(before),
        into=parts.projection(mixer.in_proj, dtype),
        conv_weight=parts.tensor(mixer.conv1d.weight[:, 0]),
        conv_bias=parts.optional(mixer.conv1d.bias),
        A_log=parts.tensor(mixer.A_log[:, None, None]),
        D=parts.tensor(mixer.D[:, None]),
        dt_bias=parts.tensor(mixer.dt_bias[:, None]),
        dt_limit=(float(low), float(high)),
        gated_norm=parts.norm(mixer.norm, groups=mixer.intermediate_size // mixer.norm.group_size),
        out=parts.projection(mixer.out_proj, dtype),
        heads=mixer.num_heads,
        head_dim=mixer.head_dim,
        groups=mixer.n_groups,
        state_size=mixer.ssm_state_size,
    )


def _block(layer: Any, dtype: torch.dtype) -> Block:
    mixer = layer.mixer
    if layer.block_type == "linear_attention":
        return _mamba2(layer.norm, mixer, dtype)
    if layer.block_type == "full_attention":
        return parts.attention(layer.norm, mixer, dtype)
    if layer.block_type == "mlp":
        up, down = parts.projection(mixer.up_proj, dtype), parts.projection(mixer.down_proj, dtype)
        return Mlp(parts.norm(layer.norm), up, down, parts.activation(mixer.act_fn))
    raise Unsupported(
        f"fastdecode does not support nemotron_h layers of type {layer.block_type!r}, only Mamba2, attention and MLP"
    )


def read(model: Any) -> Decoder:
    body = model.model
    dtype = parts.working_dtype(body.embeddings)
    return Decoder(
        embedding=parts.embedding(body.embeddings),
        layers=tuple(Layer((_block(layer, dtype),)) for layer in body.layers),
        norm=parts.norm(body.norm_f),
        head=parts.projection(model.lm_head, dtype),
    )
