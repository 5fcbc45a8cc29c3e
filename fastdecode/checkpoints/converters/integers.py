"""compressed-tensors' integers. A value is (code − `weight_zero_point`) · `weight_scale`."""

import torch
from torch import Tensor

from fastdecode.checkpoints.converters.layout import fields, integer_weight, take_order
from fastdecode.checkpoints.converters.parts import INDICES, Parts, count
from fastdecode.checkpoints.converters.scheme import Rule
from fastdecode.errors import BadPart
from fastdecode.quantization.weight import Weight


def _take_zeros(parts: Parts, rules: list[Rule], bits: int, stored: torch.Size) -> Tensor | int:
    """The zero points, unsigned. Files pack them down the rows, or hold them signed in the scales' `stored` shape."""
    name, middle, (down, across) = "weight_zero_point", 2 ** (bits - 1), parts.tiles(rules[0])
    if name not in parts and not all(rule.asymmetric for rule in rules):
        return middle
    if parts.peek(name).dtype == torch.int32:
        return fields(parts.take(name, [torch.int32], (count(down * bits, 32), across)).T, bits).T[:down]
    zeros = parts.take(name, [torch.int8], stored).reshape(down, across).int() + middle
    if zeros.min() < 0 or zeros.max() >= 2**bits:
        raise BadPart(name, f"doesn't fit into {bits} bits")
    return zeros


def _weight(parts: Parts, rules: list[Rule], codes: Tensor, bits: int) -> Weight:
    stored = parts.peek("weight_scale").shape
    scales, rules = parts.take_scales("weight_scale", rules)
    zeros, order = _take_zeros(parts, rules, bits, stored), take_order(parts, "weight_g_idx", rules)
    return integer_weight(parts, rules[0], codes=codes, bits=bits, scales=scales, zeros=zeros, order=order)


def convert_bytes(parts: Parts) -> Weight:
    """`weight` is int8 (outputs, inputs), as in W8A8."""
    codes = parts.take("weight", [torch.int8], parts.shape).view(torch.uint8) ^ 128
    return _weight(parts, parts.rules("int", codes="weight"), codes, bits=8)


def convert_words(parts: Parts) -> Weight:
    """`weight_packed` is int32 (outputs, inputs·bits / 32), with unsigned fields."""
    rules = parts.rules("int", codes="weight_packed")
    shapes = [(rule, (parts.outputs, count(parts.inputs * rule.bits, 32))) for rule in rules]
    words, rules = parts.take_fitting("weight_packed", [torch.int32], shapes)
    if "weight_shape" in parts and (stated := parts.take("weight_shape", INDICES, (2,)).tolist()) != list(parts.shape):
        raise BadPart("weight_shape", f"is {stated}, expected {list(parts.shape)}")
    return _weight(parts, rules, fields(words, bits=8), bits=rules[0].bits)
