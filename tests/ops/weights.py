"""Random weights in every format."""

import torch

from fastdecode.quantization import affine, fp4, grouped
from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.plain import plain

PACKED = ["int8", "int4", "int4_64", "table4", "nested4"]
DOWNLOADED = ["zero4/32", "zero4/128", "zero8/row", "fp8/128", "fp8/row", "fp4"]  # formats that checkpoints map onto


def _downloaded(weight, size):
    codes, scales, packing = weight["codes"].random_(256), weight["scales"], weight.format.packing
    bits, spread = 4 if packing in ("zero4", "fp4") else 8, (0.5 + torch.rand(scales.shape)) * size
    if packing == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
        scales.copy_(spread / 100)
    elif packing == "fp4":
        scales.random_(127)
        weight["outer_scales"].copy_(spread[:, 0] / 300)
    else:
        scales.copy_(grouped.with_zeros(spread * 2 / (1 << bits), torch.randint(1 << bits, scales.shape)))
    codes[:, -(-weight.inputs * bits // 8) :] = 0
    if weight.inputs * bits % 8:
        codes[:, weight.inputs // 2] &= 15
    return weight


def reordered(weight, matrices=1):
    """`weight`, in a format with zero points, with its columns in a random order for each of its matrices."""
    order = torch.stack([torch.randperm(weight.inputs) for _ in range(matrices)]).to(weight.matrix.device, torch.int32)
    return weight.format.weight(weight.shape, **weight.named_tensors() | {"order": order})


def weight_of(name, outputs, inputs, dtype=torch.float32, device="cpu"):
    """A random weight in the format `name`, with values of about inputs^-0.5."""
    size = inputs**-0.5
    if name == "plain":
        return plain((torch.randn(outputs, inputs) * size).to(device, dtype))
    weight = FORMATS[name].empty((outputs, inputs))
    if isinstance(weight.format, grouped.Grouped | fp4.Fp4):
        return _downloaded(weight, size).map(lambda tensor: tensor.to(device))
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
