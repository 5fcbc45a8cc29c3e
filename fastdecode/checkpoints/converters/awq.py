"""AWQ's gemm layout: `qweight` (inputs, outputs / 8), `qzeros` (groups, outputs / 8) and `scales` (groups, outputs)."""

import torch

from fastdecode.checkpoints.converters.layout import fields, integer_weight, widened
from fastdecode.checkpoints.converters.parts import FLOATS, Parts, count
from fastdecode.quantization.weight import Weight

_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that holds each of its eight outputs


def convert(parts: Parts) -> Weight:
    (rule,), words = parts.scheme.rules, count(parts.outputs, 8)
    groups, pairs = count(parts.inputs, rule.columns), count(parts.inputs, 2)
    stored = fields(parts.take("qweight", [torch.int32], (parts.inputs, words)), bits=8).unflatten(1, (words, 4))
    codes = stored.new_empty(words, 8, pairs)
    for output, field in enumerate(_FIELDS):  # an eighth of the matrix is unpacked at a time
        rows = widened((stored[..., field // 2] >> 4 * (field % 2) & 15).T, 2 * pairs)
        codes[:, output] = rows[:, 0::2] | rows[:, 1::2] << 4
    zeros = fields(parts.take("qzeros", [torch.int32], (groups, words)), bits=4).unflatten(1, (words, 8))
    return integer_weight(
        parts,
        rule,
        codes=codes.flatten(0, 1)[: parts.outputs],
        bits=4,
        scales=parts.take("scales", FLOATS, (groups, parts.outputs)).T,
        zeros=zeros[..., _FIELDS].flatten(1)[:, : parts.outputs].T.contiguous(),
    )
