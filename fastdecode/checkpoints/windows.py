"""Converts a part of a quantised matrix, reading little else of its tensors."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fastdecode.checkpoints.converters import ACTIVATION_PARTS, convert
from fastdecode.checkpoints.converters.parts import count
from fastdecode.checkpoints.converters.scheme import Scheme
from fastdecode.checkpoints.cuts import Cut
from fastdecode.errors import BadPart
from fastdecode.quantization.weight import Shape, Weight, joined

_INPUTS_FIRST = ("qweight", "qzeros", "scales")  # in AWQ and GPTQ
_GROUP_NUMBERS = ("g_idx", "weight_g_idx")
_IN_A_WORD = 8  # the most values that a format packs together


def _within(name: str, tensor: Tensor, dim: int, window: range, size: int, steps: list[int]) -> Tensor:
    """The entries along `dim` that cover `window` of `size` rows or columns. An entry covers one of `steps`."""
    if tensor.dim() <= dim or tensor.shape[dim] == 1 or len(window) == size:
        return tensor
    step = next((step for step in steps if count(size, step) == tensor.shape[dim]), None)
    if step is None:
        raise BadPart(name, f"has the shape {list(tensor.shape)}, which doesn't fit {size} rows or columns")
    return tensor.narrow(dim, window.start // step, count(len(window), step))


def _convert_window(parts: Mapping[str, Tensor], shape: Shape, scheme: Scheme, dim: int, span: range) -> Weight:
    tiles = {rule.columns if dim else rule.rows for rule in scheme.rules}
    steps, size = sorted({1, 2, 4, _IN_A_WORD, *filter(None, tiles)}), shape[dim]
    unit = math.lcm(*steps)
    window = range(span.start // unit * unit, min(size, count(span.stop, unit) * unit))
    own = {}
    for name, tensor in parts.items():
        if name in ACTIVATION_PARTS or (name == "weight_shape" and tensor.tolist() == list(shape)):
            continue
        if name in _GROUP_NUMBERS and dim == 1 and tensor.shape == (size,):
            if (tensor.diff() < 0).any():
                raise BadPart(name, "gives an act-order, whose groups of columns can't be split among ranks")
            tensor = tensor[window.start : window.stop] - tensor[window.start].clamp(min=0)
        elif name not in (*_GROUP_NUMBERS, "weight_shape"):
            axis = 1 - dim if name in _INPUTS_FIRST else 2 * dim if tensor.dim() == 4 else dim
            tensor = _within(name, tensor, axis, window, size, steps)
        own[name] = tensor.clone(memory_format=torch.contiguous_format)
    weight = convert(own, (shape[0], len(window)) if dim else (len(window), shape[1]), scheme)
    inner = range(span.start - window.start, span.stop - window.start)
    return weight.format.columns(weight, inner) if dim else weight.rows(inner)


def convert_part(parts: Mapping[str, Tensor], shape: Shape, scheme: Scheme, cut: Cut) -> Weight:
    """Convert the rows, or the one span of columns, in `cut`. It reads only those, so `parts` may be mapped files."""
    weight = joined([_convert_window(parts, shape, scheme, cut.dim, span) for span in cut.spans])
    return weight.format.regrouped(weight, cut.grain) if cut.grain else weight
