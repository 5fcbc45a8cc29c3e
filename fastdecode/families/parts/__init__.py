"""Readers for the modules that families share."""

from fastdecode.families.parts.common import activation, attention, decoder, gated_mlp, mlp, norm, rotary
from fastdecode.families.parts.experts import moe
from fastdecode.families.parts.mixers import conv, delta_net, mamba, mamba2
from fastdecode.families.parts.weights import projection, scaled, tensor

__all__ = [
    "activation",
    "attention",
    "conv",
    "decoder",
    "delta_net",
    "gated_mlp",
    "mamba",
    "mamba2",
    "mlp",
    "moe",
    "norm",
    "projection",
    "rotary",
    "scaled",
    "tensor",
]
