"""Reads one matrix of each expert where it lies, however the model holds them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fastdecode.blocks.projection import Plain
from fastdecode.errors import Obstacle
from fastdecode.families.parts.weights import matrix, readable, tensor
from fastdecode.quantization import stacks
from fastdecode.quantization.tensor import PackedTensor


def transposed(parameter: Any) -> Plain:
    """A stack whose shape is (experts, inputs, outputs). Its memory may be in that order, or in a linear layer's."""
    if isinstance(parameter, PackedTensor):
        return matrix(parameter)
    if parameter.is_contiguous():
        return Plain(stacks.inputs_major(tensor(parameter)))
    with torch.inference_mode(parameter.is_inference()):
        return matrix(parameter.detach().mT)


def separate(linears: Sequence[Any]) -> Plain:
    """The weights of linear layers, one for each expert."""
    read = [readable(each) if type(each) is nn.Linear else None for each in linears]
    weights = [each.weight for each in read if each and each.bias is None and each.weight.order is None]
    if (
        not weights
        or len(weights) < len(linears)
        or len({(each.format, each.shape, each.matrix.dtype, each.matrix.device) for each in weights}) > 1
    ):
        raise Obstacle("the experts are not all plain linear layers of one size and format")
    return Plain(stacks.separate(weights))
