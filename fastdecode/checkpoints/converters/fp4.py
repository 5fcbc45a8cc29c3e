"""NVFP4 and MXFP4: two e2m1 numbers in each byte, with a scale for each 16 or 32 inputs."""

import torch
from torch import Tensor

from fastdecode.checkpoints.converters.layout import padded_codes, widened
from fastdecode.checkpoints.converters.parts import FLOATS, Parts, count
from fastdecode.errors import BadPart
from fastdecode.quantization.fp4 import FP4, GROUP, from_powers
from fastdecode.quantization.weight import Weight, padded

_MX_GROUP = 32


def _weight(parts: Parts, codes: Tensor, scales: Tensor, outer_scales: Tensor) -> Weight:
    return FP4.weight(
        parts.shape,
        codes=padded_codes(codes, parts.inputs, bits=4),
        scales=widened(scales, padded(parts.inputs) // GROUP),
        outer_scales=outer_scales.expand(parts.outputs).contiguous(),
    )


def _take_codes(parts: Parts, name: str, kind: str) -> Tensor:
    parts.rules(kind, codes=name)
    return parts.take(name, [torch.uint8], (parts.outputs, count(parts.inputs, 2)))


def _nvfp4(parts: Parts, codes: str, outer: str, divides: bool) -> Weight:
    packed = _take_codes(parts, codes, "nvfp4")
    scales = parts.take("weight_scale", [torch.float8_e4m3fn], (parts.outputs, count(parts.inputs, GROUP)))
    if scales.view(torch.uint8).max() >= 127:
        raise BadPart("weight_scale", "holds nan or a negative number")
    factor = parts.take(outer, FLOATS, (), (1,)).float().reshape(1)
    if divides and not (factor := 1 / factor).isfinite():
        raise BadPart(outer, "is 0, and the weight is divided by it")
    return _weight(parts, packed, scales.view(torch.uint8), factor)


def _mxfp4(parts: Parts, codes: Tensor, scales: str) -> Weight:
    exponents = parts.take(scales, [torch.uint8], (parts.outputs, count(parts.inputs, _MX_GROUP)))
    if exponents.max() == 255:
        raise BadPart(scales, "holds nan")
    return _weight(parts, codes, *from_powers(exponents))


def convert_modelopt(parts: Parts) -> Weight:
    return _nvfp4(parts, codes="weight", outer="weight_scale_2", divides=False)


def convert_compressed(parts: Parts) -> Weight:
    if parts.peek("weight_scale").dtype == torch.uint8:
        return _mxfp4(parts, _take_codes(parts, "weight_packed", "mxfp4"), scales="weight_scale")
    return _nvfp4(parts, codes="weight_packed", outer="weight_global_scale", divides=True)


def convert_blocks(parts: Parts) -> Weight:
    """One expert of gpt-oss: `blocks` (outputs, inputs / 32, 16) and `scales` (outputs, inputs / 32)."""
    blocks = parts.take("blocks", [torch.uint8], (parts.outputs, count(parts.inputs, _MX_GROUP), _MX_GROUP // 2))
    return _mxfp4(parts, blocks.flatten(1), scales="scales")
