"""GPTQ: `qweight` (inputs·bits / 32, outputs), `qzeros` (groups, outputs·bits / 32), `scales` and `g_idx`."""

import torch

from fastdecode.checkpoints.converters.layout import fields, integer_weight, take_order
from fastdecode.checkpoints.converters.parts import FLOATS, Parts, count
from fastdecode.quantization.weight import Weight

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def convert(parts: Parts) -> Weight:
    shapes = [(rule, (count(parts.inputs * rule.bits, 32), parts.outputs)) for rule in parts.scheme.rules]
    words, rules = parts.take_fitting("qweight", [torch.int32], shapes)
    scales, rules = parts.take_fitting("scales", FLOATS, [(rule, parts.tiles(rule)[::-1]) for rule in rules])
    bits = rules[0].bits
    zeros = parts.take("qzeros", [torch.int32], (len(scales), count(parts.outputs * bits, 32)))
    if parts.scheme.method == "gptq":
        # The first version stores each zero point less 1. GPTQModel subtracts from whole words, so a 0 borrows.
        zeros = zeros + _ONE_IN_EACH_FIELD[bits]
    return integer_weight(
        parts,
        rules[0],
        codes=fields(words.T, bits=8),
        bits=bits,
        scales=scales.T,
        zeros=fields(zeros, bits)[:, : parts.outputs].T.contiguous(),
        order=take_order(parts, "g_idx", rules),
    )
