"""Turns the tensors of one stored matrix into a `Weight`, with one file for each way of storing it."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fastdecode.checkpoints.converters import awq, fp4, fp8, gptq, integers
from fastdecode.checkpoints.converters.parts import Parts
from fastdecode.checkpoints.converters.scheme import Scheme
from fastdecode.errors import BadPart
from fastdecode.quantization.weight import Shape, Weight

CODES = ("weight", "weight_packed", "qweight", "blocks")  # a matrix has one of these
WEIGHT_PARTS = (
    *CODES,
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "weight_zero_point"),
    *("weight_g_idx", "weight_shape", "qzeros", "scales", "g_idx"),
)
# Scales for rounding activations, keys and values. We round none of them.
ACTIVATION_PARTS = (
    *(f"{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
    *("input_global_scale", "activation_scale", "kv_scale", "prob_scale"),
)

# By method, and by the name and dtype of the codes.
_CONVERTERS: dict[str, dict[tuple[str, torch.dtype], Callable[[Parts], Weight]]] = {
    "compressed-tensors": {
        ("weight", torch.float8_e4m3fn): fp8.convert,
        ("weight", torch.int8): integers.convert_bytes,
        ("weight_packed", torch.int32): integers.convert_words,
        ("weight_packed", torch.uint8): fp4.convert_compressed,
    },
    "modelopt": {("weight", torch.float8_e4m3fn): fp8.convert, ("weight", torch.uint8): fp4.convert_modelopt},
    "fp8": {("weight", torch.float8_e4m3fn): fp8.convert},
    "mxfp4": {("blocks", torch.uint8): fp4.convert_blocks},
    "awq": {("qweight", torch.int32): awq.convert},
    "gptq": {("qweight", torch.int32): gptq.convert},
    "gptq_v2": {("qweight", torch.int32): gptq.convert},
}


def convert(parts: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> Weight:
    """The matrix of `shape` that `parts` hold, keyed by last names such as `weight_packed` and `weight_scale`.

    The tensors aren't changed, and the result shares their memory where the layouts agree. Raises `BadPart` for one
    that is missing, malformed or left over. Activations' scales may be among them, and are ignored.
    """
    if not (known := _CONVERTERS.get(scheme.method)):
        raise BadPart(next(iter(parts)), "seems to be quantised, but the checkpoint has no quantisation settings")
    for (name, dtype), converter in known.items():
        if name in parts and parts[name].dtype == dtype:
            unread = Parts({key: parts[key] for key in parts if key not in ACTIVATION_PARTS}, shape, scheme)
            weight = converter(unread)
            unread.check_all_taken()
            return weight
    expected = f"{scheme.method} stores codes as {' or '.join(f'{name} in {dtype}' for name, dtype in known)}"
    if found := next((name for name in CODES if name in parts), None):
        raise BadPart(found, f"is {parts[found].dtype}, but {expected}")
    raise BadPart(next(iter(known))[0], f"is missing: {expected}")
