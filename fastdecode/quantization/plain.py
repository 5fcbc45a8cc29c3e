"""The format of a weight that isn't quantised: its values, in a float dtype."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.quantization.weight import Format, Rows, Shape, TensorSpec, Weight, take_rows


@dataclass(frozen=True)
class Floats(Format):
    def specs(self, shape: Shape) -> dict[str, TensorSpec]:
        return {"values": TensorSpec(shape, (torch.float32, torch.bfloat16, torch.float16))}

    def dequantize(self, weight: Weight, rows: Rows) -> Tensor:
        return take_rows(weight["values"], rows)


PLAIN = Floats(name="plain", title="plain", packing="plain")
FORMATS = (PLAIN,)


def plain(values: Tensor) -> Weight:
    """An (outputs, inputs) tensor as a weight, without a copy."""
    outputs, inputs = values.shape
    return PLAIN.weight((outputs, inputs), values=values)
