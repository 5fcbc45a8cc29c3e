"""FP8: `weight` in e4m3 (outputs, inputs), times a scale for the matrix, for each row or for each block."""

import torch

from fastdecode.checkpoints.converters.layout import by_output, padded_codes, widened
from fastdecode.checkpoints.converters.parts import FLOATS, Parts
from fastdecode.errors import BadPart
from fastdecode.quantization.grouped import grouped
from fastdecode.quantization.weight import Weight


def convert(parts: Parts) -> Weight:
    codes = parts.take("weight", [torch.float8_e4m3fn], parts.shape).view(torch.uint8)
    if codes.max() == 255 or codes.view(torch.int8).max() == 127:
        raise BadPart("weight", "holds nan")
    inverse = parts.scheme.method == "fp8" and "weight_scale" not in parts  # it multiplies too, despite its name
    name = "weight_scale_inv" if inverse else "weight_scale"
    stored = parts.peek(name).shape
    scales, (rule, *_) = parts.take_scales(name, parts.rules("fp8", codes="weight"))
    if "weight_zero_point" in parts:
        zeros = parts.take("weight_zero_point", [torch.float8_e4m3fn, torch.int8, *FLOATS], stored)
        if zeros.float().any():
            raise BadPart("weight_zero_point", "isn't 0, and FP8 has no zero points")
    format_ = grouped("fp8", rule.columns)
    return format_.weight(
        parts.shape,
        codes=padded_codes(codes, parts.inputs, bits=8),
        scales=widened(by_output(scales.float(), rule, parts.outputs), format_.groups(parts.inputs)),
    )
