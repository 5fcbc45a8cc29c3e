"""Readers for the modules that families share."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fastdecode.blocks.attention import Attention
from fastdecode.blocks.positions import Rotary
from fastdecode.blocks.projection import Foreign, Norm, Plain, Projection
from fastdecode.errors import Obstacle, Unsupported
from fastdecode.families.hooks import is_intercepted
from fastdecode.ops.checks import FLOATS

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "LinearActivation": "none",
}


def _is_plain(tensor: Any) -> bool:
    """A quantised or sharded weight can report a float dtype, so its type matters too."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.is_contiguous()


def tensor(parameter: Any) -> Tensor:
    """An alias of the parameter's memory, on which we can set torch.compile's marks without touching the model."""
    if not _is_plain(parameter):
        raise Obstacle(f"a weight is sharded, quantised or not contiguous ({type(parameter).__name__})")
    with torch.inference_mode(False):
        return parameter.detach()


def optional(parameter: Any) -> Tensor | None:
    return None if parameter is None else tensor(parameter)


def projection(module: Any, dtype: torch.dtype) -> Projection:
    """A linear layer, or whatever stands in for one and would be handed inputs of `dtype`."""
    is_linear = type(module) is nn.Linear or type(module).__name__ == "FalconLinear"
    if is_linear and not is_intercepted(module) and _is_plain(module.weight):
        bias = module.bias
        if bias is None or (_is_plain(bias) and bias.dtype == module.weight.dtype):
            return Plain(tensor(module.weight), optional(bias))
    sized = [part.out_features for part in module.modules() if hasattr(part, "out_features")]
    if not hasattr(module, "out_features") and len(set(sized)) != 1:
        raise Obstacle(f"a projection was replaced by a {type(module).__name__}, which has no out_features")
    return Foreign(module, getattr(module, "out_features", None) or sized[0], dtype)


def embedding(module: Any) -> Projection:
    if (
        type(module) is nn.Embedding
        and module.max_norm is None
        and not is_intercepted(module)
        and _is_plain(module.weight)
    ):
        return Plain(tensor(module.weight))
    return Foreign(module, module.weight.shape[0], working_dtype(module))


def working_dtype(embedding: Any) -> torch.dtype:
    """The dtype in which stock code passes activations from module to module."""
    if embedding.weight.dtype not in FLOATS:
        raise Obstacle(f"the embedding is {embedding.weight.dtype}, and the kernels take float32, bfloat16 and float16")
    return embedding.weight.dtype


def norm(module: Any, groups: int = 1) -> Norm:
    if type(module) is nn.LayerNorm:
        return Norm(tensor(module.weight), module.eps, optional(module.bias), center=True)
    if "RMSNorm" not in type(module).__name__:
        raise Obstacle(f"a norm was replaced by a {type(module).__name__}")
    return Norm(tensor(module.weight), float(module.variance_epsilon), groups=groups)


def activation(module: Any) -> str:
    name = type(module).__name__
    if name not in _ACTIVATIONS:
        raise Unsupported(f"fastdecode does not support the activation {name}. It knows {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def attention(before: Any, module: Any, dtype: torch.dtype, window: int | None = None) -> Attention:
    """Attention with separate q_proj, k_proj and v_proj. Heads are counted from the weights, which may be pruned."""
    q, k, v, out = (projection(part, dtype) for part in (module.q_proj, module.k_proj, module.v_proj, module.o_proj))
    width = module.head_dim
    return Attention(
        norm(before), (q, k, v), out, q.outputs // width, k.outputs // width, width, module.scaling, window
    )


def rotary(module: Any) -> Rotary:
    kind, config, scale = module.rope_type, module.config, float(module.attention_scaling)
    if kind in ("default", "linear", "llama3", "yarn", "proportional"):
        return Rotary(tensor(module.inv_freq), scale)
    if kind not in ("dynamic", "longrope"):
        raise Unsupported(f"fastdecode does not support rope_type {kind!r}")

    def stretched(length: int) -> Tensor:
        return ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)[0]

    once = kind == "longrope"
    limit = config.rope_parameters["original_max_position_embeddings"] if once else module.original_max_seq_len
    return Rotary(tensor(module.original_inv_freq), scale, limit, stretched, once)  # stock calls rewrite inv_freq
