"""Gives experts' weights the layout that the kernels read: each expert's (outputs, inputs), one below another.

Weights in another layout are moved into this one, in place. Their values and shapes stay as they are.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastdecode.blocks.projection import Plain
from fastdecode.errors import Obstacle
from fastdecode.families.parts.weights import matrix, readable
from fastdecode.quantization.tensor import PackedTensor

_MARK = "_fastdecode_transposed"


def _move(tensor: Tensor, transpose: bool) -> None:
    if not (tensor.mT if transpose else tensor).is_contiguous():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.data = tensor.data.mT.contiguous().mT if transpose else tensor.data.contiguous()


def restore(parameters: Iterable[Tensor]) -> None:
    """Undo `transposed`, for gradients too."""
    for parameter in parameters:
        if vars(parameter).pop(_MARK, False):
            for tensor in (parameter, parameter.grad):
                if tensor is not None:
                    _move(tensor, transpose=False)


@functools.cache
def _restore_before_optimiser_steps() -> None:
    """A fused optimiser walks raw memory, and its state may have been made in stock's layout."""
    register_optimizer_step_pre_hook(
        lambda optimiser, *_: restore(each for group in optimiser.param_groups for each in group["params"])
    )


def transposed(parameter: Any) -> Plain:
    """A stack whose shape is (experts, inputs, outputs)."""
    if isinstance(parameter, PackedTensor):
        return matrix(parameter)
    if type(parameter) is nn.Parameter:
        _restore_before_optimiser_steps()
        _move(parameter, transpose=True)
        vars(parameter)[_MARK] = True
    with torch.inference_mode(parameter.is_inference()):
        return matrix(parameter.detach().mT)


def _as_one(parts: Sequence[Tensor]) -> Tensor | None:
    """All of them as one tensor, if they lie one after another."""
    first, storage = parts[0], parts[0].untyped_storage()
    places = [(part.untyped_storage()._cdata, part.storage_offset()) for part in parts]
    if places != [(storage._cdata, index * first.numel()) for index in range(len(parts))]:
        return None
    return first.as_strided((len(parts) * len(first), *first.shape[1:]), first.stride())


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
    stacked = []
    with torch.inference_mode(False), torch.no_grad():
        for index, parts in enumerate(zip(*(weight.tensors for weight in weights), strict=True)):
            if (whole := _as_one(parts) if parts[0].numel() else parts[0]) is None:
                whole = torch.cat(parts)
                for linear, part in zip(linears, whole.chunk(len(linears)), strict=True):
                    packed = isinstance(linear.weight, PackedTensor)
                    setattr(linear.weight, ("codes", "scales", "extra")[index] if packed else "data", part)
            stacked.append(whole)
    return Plain(
        replace(weights[0], shape=(len(linears) * weights[0].outputs, weights[0].inputs), tensors=tuple(stacked))
    )
