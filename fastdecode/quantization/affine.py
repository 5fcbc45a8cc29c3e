"""Our own format, as int8 and int4. A value is code·scale + offset, with one scale and offset for a group of columns.

codes   uint8 (outputs, padded·bits / 8), where `padded` is the inputs rounded up to a multiple of 64. In int4 a byte
        holds two codes, the first in the low bits.
scales  fp16 (outputs, groups, 2): each group's scale and its offset. A group has 32 columns in "int4", and 64 in "int8"
        and "int4_64".

Pickles of quantised models hold these tensors, so their layout must stay as it is.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode.quantization.feedback import Feedback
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

_ELEMENTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 24}  # what stays in a CPU's cache, and what keeps a GPU busy
_ELEMENTS_FED_BACK = 1 << 23  # more at once, since error feedback runs a few small ops for each column


@dataclass(frozen=True)
class Affine(Format):
    bits: int
    group_columns: int
    refits: int  # rounds of least squares in `quantize`

    @property
    def largest_code(self) -> int:
        return (1 << self.bits) - 1

    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        outputs, inputs = shape
        return {
            "codes": TensorSpec((outputs, padded(inputs) * self.bits // 8), (torch.uint8,)),
            "scales": TensorSpec((outputs, padded(inputs) // self.group_columns, 2), (torch.float16,)),
        }

    def dequantize(self, weight: Weight, rows: Rows) -> Tensor:
        codes = take_rows(weight["codes"], rows)
        codes = nibbles(codes) if self.bits == 4 else codes
        pairs = take_rows(weight["scales"].flatten(1), rows).unflatten(-1, (-1, 2))
        scales, offsets = pairs.float().split(1, dim=-1)
        values = codes.unflatten(-1, (-1, self.group_columns)) * scales + offsets
        return values.flatten(-2)[..., : weight.inputs]

    @property
    def grain(self) -> int:
        return self.group_columns

    def columns(self, weight: Weight, span: range) -> Weight:
        codes = take_columns(weight["codes"], span, 8 // self.bits)
        return self.weight(
            (weight.outputs, len(span)), codes=codes, scales=take_columns(weight["scales"], span, self.grain)
        )

    def quantize(self, values: Tensor, moments: Tensor | None = None) -> Weight:
        """Choose the codes, scales and offsets for an (outputs, inputs) matrix.

        Given the `moments` of its inputs (see feedback.py), it minimises the error of its outputs, not of its values.
        """
        outputs, inputs = values.shape
        weight = self.empty((outputs, inputs), values.device)
        if values.is_meta:
            return weight
        columns = padded(inputs)
        feedback = None if moments is None else Feedback(moments.to(values.device))
        importance = feedback.importance[:columns] if feedback else values.new_ones(columns, dtype=torch.float32)
        importance = F.normalize(importance.view(-1, self.group_columns), p=1, dim=1)
        fitted_rows = max(1, _ELEMENTS_AT_ONCE.get(values.device.type, _ELEMENTS_AT_ONCE["cpu"]) // columns)
        step = max(fitted_rows, _ELEMENTS_FED_BACK // columns) if feedback else fitted_rows
        for first in range(0, outputs, step):
            rows = slice(first, first + step)
            filled = F.pad(values[rows].float(), (0, columns - inputs), mode="replicate")
            groups = filled.unflatten(1, (-1, self.group_columns))
            pairs = torch.cat([self._fit(some, importance) for some in groups.split(fitted_rows)])
            scale, offset = pairs.float().split(1, dim=-1)
            if feedback:
                codes = feedback.round(groups, scale=scale, offset=offset, largest_code=self.largest_code)
            else:
                codes = self._nearest_codes(groups, scale=scale, offset=offset).to(torch.uint8)
            codes = codes.flatten(1)
            weight["codes"][rows] = codes if self.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
            weight["scales"][rows] = pairs
        return weight

    def _nearest_codes(self, groups: Tensor, *, scale: Tensor, offset: Tensor) -> Tensor:
        return (groups - offset).div_(scale.where(scale != 0, 1)).round_().clamp_(0, self.largest_code)

    def _fit(self, groups: Tensor, importance: Tensor) -> Tensor:
        """Each group's scale and offset. `importance` weighs the errors of a group's columns, and sums to 1.

        It starts from the group's range, and then alternates rounding with least squares. Each round lowers the error.
        """
        offset = groups.amin(-1, keepdim=True)
        scale = (groups.amax(-1, keepdim=True) - offset) / self.largest_code
        mean = offset + ((groups - offset) * importance).sum(-1, keepdim=True)
        for _ in range(self.refits):
            codes = self._nearest_codes(groups, scale=scale, offset=offset)
            middle = (codes * importance).sum(-1, keepdim=True)
            weighed = codes.sub_(middle) * importance
            spread = (weighed * codes).sum(-1, keepdim=True)
            scale = ((weighed * groups).sum(-1, keepdim=True) / spread).where(spread > 1e-6, scale)
            offset = mean - scale * middle
        return torch.cat([scale, offset], dim=-1).half()


# With 256 levels, refitting gains nothing.
INT8 = Affine(name="int8", title="int8", packing="int8", bits=8, group_columns=64, refits=0)
INT4 = Affine(name="int4", title="int4", packing="int4", bits=4, group_columns=32, refits=6)
INT4_64 = Affine(name="int4_64", title="int4", packing="int4_64", bits=4, group_columns=64, refits=6)
FORMATS = (INT8, INT4, INT4_64)
BY_NAME = {each.name: each for each in FORMATS}
