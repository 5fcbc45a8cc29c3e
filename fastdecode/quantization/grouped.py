"""Integers with a zero point, as in AWQ, GPTQ and compressed-tensors, and FP8. Each group of columns has one scale.

codes   uint8 (outputs, padded·bits / 8), where `padded` is the inputs rounded up to a multiple of 64. With 4 bits a
        byte holds two codes, the first in the low bits. Codes past the width are 0.
scales  fp32 (outputs, groups), where `groups` is padded / group rounded up, or 1 for a whole row.

In FP8 a code is an e4m3 number, never a NaN, and a value is code·scale. Otherwise a value is (code − zero)·scale, and:

scales  has the zero point in the lowest byte of each word. That byte counts as 0 in the scale. A scale from fp16 or
        bf16 doesn't use it, and one from fp32 is rounded by at most 2⁻¹⁶.
order   int32 (matrices, inputs), for GPTQ's act-order: stored column j belongs to input order[j]. A stack of experts
        has one row of it for each matrix. With no rows, the columns are in their own order.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.quantization.weight import (
    Format,
    Rows,
    Shape,
    TensorSpec,
    Weight,
    nibbles,
    padded,
    take_columns,
    take_rows,
)

GROUPS = (32, 64, 128, 256, 512, 1024, 0)  # 0 is a whole row


def with_zeros(scales: Tensor, zeros: Tensor | int) -> Tensor:
    """Pack zero points, from 0 to 255, into the lowest byte of each scale, as the integer formats store them."""
    words = (scales.float().contiguous().view(torch.int32) + 128) & -256
    return (words | (zeros.int() if isinstance(zeros, Tensor) else zeros)).view(torch.float32)


@dataclass(frozen=True)
class Grouped(Format):
    bits: int
    group: int

    def groups(self, inputs: int) -> int:
        return -(-padded(inputs) // self.group) if self.group else 1

    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        outputs, inputs = shape
        specs = {
            "codes": TensorSpec((outputs, padded(inputs) * self.bits // 8), (torch.uint8,)),
            "scales": TensorSpec((outputs, self.groups(inputs)), (torch.float32,)),
        }
        return specs if self.packing == "fp8" else specs | {"order": TensorSpec(("matrices", inputs), (torch.int32,))}

    def dequantize(self, weight: Weight, rows: Rows) -> Tensor:
        codes, scales = take_rows(weight["codes"], rows), take_rows(weight["scales"], rows)
        inputs, group = weight.inputs, self.group or padded(weight.inputs)

        def spread(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(group, -1)[..., :inputs]

        if self.packing == "fp8":
            return codes.view(torch.float8_e4m3fn)[..., :inputs].float() * spread(scales)
        words, codes = scales.view(torch.int32), nibbles(codes) if self.bits == 4 else codes
        values = (codes[..., :inputs] - spread(words & 255)) * spread((words & -256).view(torch.float32))
        if not len(order := weight["order"]):
            return values
        matrices = torch.arange(weight.outputs, device=order.device)[rows] // (weight.outputs // len(order))
        return torch.empty_like(values).scatter_(-1, order[matrices].long(), values)

    @property
    def grain(self) -> int:
        return GROUPS[0] if self.group else 8 // self.bits

    def columns(self, weight: Weight, span: range) -> Weight:
        """A copy of the columns in `span`. If that cuts through a group, the copy has smaller groups."""
        weight = self.regrouped(weight, math.gcd(span.start, len(span)))
        own = weight.format
        assert isinstance(own, Grouped)
        tensors = {
            "codes": take_columns(weight["codes"], span, 8 // self.bits),
            "scales": take_columns(weight["scales"], span, own.group) if own.group else weight["scales"].clone(),
        }
        order = {} if self.packing == "fp8" else {"order": weight["order"].new_empty(0, len(span))}
        return own.weight((weight.outputs, len(span)), **tensors, **order)

    def regrouped(self, weight: Weight, columns: int) -> Weight:
        if not self.group or columns % self.group == 0:
            return weight
        finer = grouped(self.packing, math.gcd(self.group, columns))
        scales = weight["scales"].repeat_interleave(self.group // finer.group, 1)[:, : finer.groups(weight.inputs)]
        return finer.weight(weight.shape, **weight.named_tensors() | {"scales": scales.contiguous()})


def grouped(packing: str, group: int) -> Grouped:
    """The format for a `packing` of "zero4", "zero8" or "fp8", and a `group` from GROUPS."""
    bits = 4 if packing == "zero4" else 8
    title = "FP8" if packing == "fp8" else f"{bits}-bit integers with zero points"
    return Grouped(name=f"{packing}/{group or 'row'}", title=title, packing=packing, bits=bits, group=group)


FORMATS = tuple(grouped(packing, group) for packing in ("zero4", "zero8", "fp8") for group in GROUPS)
