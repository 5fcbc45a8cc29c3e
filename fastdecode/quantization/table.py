"""bitsandbytes' format, for nf4 and fp4. A value is levels[code]·scale, with one scale for a block of the flat matrix.

codes         uint8 (outputs, inputs / 2). A byte holds two codes, the first in the high bits.
scales        fp32 (blocks,).
levels        fp32 (16,): what the codes stand for.

With nested scales, `scales` holds uint8 codes too, and a block's scale is scale_levels[code]·outer scale + offset:

outer_scales  fp32, one for each 256 blocks.
scale_levels  fp32 (256,).
scale_offset  fp32 (1,).
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastdecode.quantization.weight import PACKED_COLUMNS, Format, Rows, Shape, TensorSpec, Weight, take_rows

_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)  # the sizes that bitsandbytes offers
_DEFAULT_BLOCK = 64
_NESTED_BLOCKS = 256
_FLOAT32 = (torch.float32,)
_UINT8 = (torch.uint8,)


@dataclass(frozen=True)
class Table(Format):
    block: int  # elements that share a scale
    nested: bool

    looks_up_codes: ClassVar[bool] = True

    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        outputs, inputs = shape
        blocks = outputs * inputs // self.block
        specs = {
            "codes": TensorSpec((outputs, inputs // 2), _UINT8),
            "scales": TensorSpec((blocks,), _UINT8 if self.nested else _FLOAT32),
            "levels": TensorSpec((16,), _FLOAT32),
        }
        if self.nested:
            specs["outer_scales"] = TensorSpec((-(-blocks // _NESTED_BLOCKS),), _FLOAT32)
            specs["scale_levels"] = TensorSpec((256,), _FLOAT32)
            specs["scale_offset"] = TensorSpec((1,), _FLOAT32)
        return specs

    def why_unfit(self, shape: Shape) -> str | None:
        outputs, inputs = shape
        if inputs % PACKED_COLUMNS:
            return f"its width must be a multiple of {PACKED_COLUMNS}, got {inputs}"
        if outputs * inputs % self.block:
            return f"it must hold whole blocks of {self.block}, got {outputs * inputs} elements"
        return None

    def dequantize(self, weight: Weight, rows: Rows) -> Tensor:
        codes, run = take_rows(weight["codes"], rows), min(_BLOCKS)  # a run of columns never spans two blocks
        codes = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(-2)
        row_starts = torch.arange(weight.outputs, device=codes.device)[rows][..., None] * weight.inputs
        blocks = (row_starts + torch.arange(0, weight.inputs, run, device=codes.device)) // self.block
        scales = weight["scales"][blocks]
        if self.nested:
            outer = weight["outer_scales"][blocks // _NESTED_BLOCKS]
            scales = weight["scale_levels"][scales.long()] * outer + weight["scale_offset"]
        return (weight["levels"][codes.long()].unflatten(-1, (-1, run)) * scales[..., None]).flatten(-2)

    def triton_scalars(self) -> tuple[int, ...]:
        """The base-2 logarithm of the block size."""
        return (self.block.bit_length() - 1,)


def _format(*, block: int, nested: bool) -> Table:
    packing = "nested4" if nested else "table4"
    return Table(
        name=packing if block == _DEFAULT_BLOCK else f"{packing}/{block}",
        title="bitsandbytes 4-bit with nested scales" if nested else "bitsandbytes 4-bit",
        packing=packing,
        block=block,
        nested=nested,
    )


FORMATS = tuple(_format(block=block, nested=nested) for nested in (False, True) for block in _BLOCKS)


def from_bitsandbytes(parameter: Any) -> Weight | None:
    """The memory of a `Params4bit` as a weight, or None if the kernels can't read it where it lies."""
    state = getattr(parameter, "quant_state", None)
    if state is None or getattr(state, "packing_format_for_cpu", False):  # rearranged for its own CPU kernel
        return None
    outputs, inputs = state.shape
    shape, chosen = (outputs, inputs), _format(block=state.blocksize, nested=bool(state.nested))
    if chosen not in FORMATS or chosen.why_unfit(shape):
        return None
    tables = {"scales": state.absmax, "levels": state.code}
    if state.nested:
        if state.state2.blocksize != _NESTED_BLOCKS or not isinstance(state.offset, Tensor):
            return None
        tables["outer_scales"] = state.state2.absmax
        tables["scale_levels"] = state.state2.code
        tables["scale_offset"] = state.offset.view(1)
    specs = chosen.specs(shape)
    if any(table.dtype not in specs[name].dtypes or table.device != parameter.device for name, table in tables.items()):
        return None
    codes = parameter.data.as_subclass(Tensor).flatten().view(torch.uint8).view(outputs, inputs // 2)
    return chosen.weight(shape, codes=codes, **tables)
