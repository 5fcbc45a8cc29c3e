"""Random weights in every format."""

import torch

from fastdecode.quantization import affine
from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.plain import plain

PACKED = ["int8", "int4", "table4", "nested4"]


def weight_of(name, outputs, inputs, dtype=torch.float32, device="cpu"):
    """A random weight in the format `name`, with values of about inputs^-0.5."""
    size = inputs**-0.5
    if name == "plain":
        return plain((torch.randn(outputs, inputs) * size).to(device, dtype))
    weight = FORMATS[name].empty((outputs, inputs))
    for part, tensor in weight.named_tensors().items():
        if tensor.dtype == torch.uint8:
            tensor.random_(256)
        elif name in affine.BY_NAME:
            spread = (0.5 + torch.rand(tensor.shape[:2])) * size
            tensor.copy_(torch.stack([2 * spread / weight.format.largest_code, -spread], dim=-1))
        elif part.endswith("levels"):
            tensor.normal_()
        elif part == "scale_offset":
            tensor.fill_(size)
        else:
            tensor.copy_(torch.rand(tensor.shape) * size)
    return weight.map(lambda tensor: tensor.to(device))
