"""NVFP4, which also holds MXFP4. A value is code·scale·outer scale.

codes         uint8 (outputs, padded / 2), where `padded` is the inputs rounded up to a multiple of 64. A byte holds two
              e2m1 numbers, the first in the low bits: a sign bit (8) over an index into LEVELS. Past the width, 0.
scales        uint8 (outputs, padded / 16): one e4m3 number for each 16 columns, never negative or NaN.
outer_scales  fp32 (outputs,). Checkpoints have one for a matrix, but a stack of experts joins many matrices.
"""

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

LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
GROUP = 16
_LARGEST_POWER = 8  # of two, that e4m3 holds. The smallest is -9.


@dataclass(frozen=True)
class Fp4(Format):
    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        outputs, inputs = shape
        return {
            "codes": TensorSpec((outputs, padded(inputs) // 2), (torch.uint8,)),
            "scales": TensorSpec((outputs, padded(inputs) // GROUP), (torch.uint8,)),
            "outer_scales": TensorSpec((outputs,), (torch.float32,)),
        }

    def dequantize(self, weight: Weight, rows: Rows) -> Tensor:
        codes = nibbles(take_rows(weight["codes"], rows)).to(torch.int16)
        # An e2m1 number is the fp16 number with the same sign, exponent and first fraction bit, times 2¹⁴.
        levels = ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14
        scales = take_rows(weight["scales"], rows).view(torch.float8_e4m3fn).float()
        scales = scales * weight["outer_scales"][rows][..., None]
        return (levels.unflatten(-1, (-1, GROUP)) * scales[..., None]).flatten(-2)[..., : weight.inputs]

    @property
    def grain(self) -> int:
        return GROUP

    def columns(self, weight: Weight, span: range) -> Weight:
        return self.weight(
            (weight.outputs, len(span)),
            codes=take_columns(weight["codes"], span, 2),
            scales=take_columns(weight["scales"], span, GROUP),
            outer_scales=weight["outer_scales"].clone(),
        )


def from_powers(exponents: Tensor) -> tuple[Tensor, Tensor]:
    """`scales` and `outer_scales` for MXFP4's uint8 (outputs, blocks) scales, each 2^(exponent − 127) for 32 columns.

    They are exact down to 2⁻¹⁷ of a row's largest scale. Smaller ones become 0.
    """
    largest = exponents.amax(1, keepdim=True).int()
    scales = (exponents.int() - largest + _LARGEST_POWER).float().exp2().to(torch.float8_e4m3fn)
    outer = (largest[:, 0] - 127 - _LARGEST_POWER).float().exp2()
    return scales.view(torch.uint8).repeat_interleave(2, 1), outer


FP4 = Fp4(name="fp4", title="FP4", packing="fp4")
FORMATS = (FP4,)
