"""The files of a saved quantised model, in version 1. Users keep them, so any change here needs a new version.

config.json has a `quantization_config`:

quant_method  "fastdecode"
version       1
formats       For each format's name, such as "int4" or "fp8/128", the names of the weights that are in it. After
              ".T" the model has the weight as (..., inputs, outputs), and it is stored as the transpose of that.
reordered     The names of the weights that have an `order`.

The safetensors files name tensors as the model's `state_dict` does, so experts are stacked. A tied weight is stored
once. A packed weight NAME is stored as the tensors that affine.py, grouped.py or fp4.py in quantization/ describe:

NAME          The codes, as uint8 (..., outputs, blocks, 32). With one more dimension than the weight, they never fit
              the plain model, so transformers fails without fastdecode and can't take them for values.
NAME_PART     Each other tensor, as it is: NAME_scales, NAME_outer_scales and NAME_order. An empty order is left out.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.quantization_config import QuantizationConfigMixin

from fastdecode.quantization import affine, fp4, grouped
from fastdecode.quantization.tensor import TRANSPOSED, PackedTensor, stored_shape

METHOD = "fastdecode"
VERSION = 1
_BLOCK_BYTES = 32
_FORMATS = {each.name: each for module in (affine, grouped, fp4) for each in module.FORMATS}
DTYPE_NAMES = {torch.uint8: "U8", torch.int32: "I32", torch.float16: "F16", torch.float32: "F32"}  # in safetensors


class FastdecodeConfig(QuantizationConfigMixin):
    """Pickles of quantised models name this class: keep its name and its module."""

    def __init__(self, version: Any = None, formats: Any = None, reordered: Any = (), **others: Any) -> None:
        if version != VERSION:
            advice = "Upgrade fastdecode." if type(version) is int and version > VERSION else "config.json is damaged."
            raise ValueError(
                f"fastdecode: this model was saved in version {version!r} of the quantised format, and this release "
                f"reads version {VERSION}. {advice}"
            )
        if not isinstance(formats, dict) or not all(map(_are_names, (reordered, *formats.values()))):
            raise ValueError("fastdecode: the quantization_config in config.json doesn't list the quantised weights")
        if unknown := next((name for name in formats if name.removesuffix(TRANSPOSED) not in _FORMATS), None):
            raise ValueError(
                f"fastdecode: config.json gives the unknown format {unknown!r} for {', '.join(formats[unknown][:1])}. "
                "A newer fastdecode may read it."
            )
        self.quant_method: Any = METHOD
        self.version, self.formats, self.reordered = version, formats, list(reordered)

    @staticmethod
    def listing(weights: Mapping[str, PackedTensor]) -> "FastdecodeConfig":
        formats: dict[str, list[str]] = {}
        for name, weight in weights.items():
            formats.setdefault(weight.packing, []).append(name)
        reordered = [name for name, weight in weights.items() if weight.as_weight().order is not None]
        return FastdecodeConfig(version=VERSION, formats=formats, reordered=reordered)


def _are_names(names: Any) -> bool:
    return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)


def _key(name: str, part: str) -> str:
    return name if part == "codes" else f"{name}_{part}"


def split(name: str, weight: PackedTensor) -> dict[str, Tensor]:
    """The tensors to store for `weight`, by name. They share its memory."""
    parts = {part: tensor.contiguous() for part, tensor in weight.as_weight().named_tensors().items()}
    parts["codes"] = parts["codes"].view(*stored_shape(weight.shape, weight.packing)[:-1], -1, _BLOCK_BYTES)
    return {_key(name, part): tensor for part, tensor in parts.items() if tensor.numel()}


def outline(like: Tensor, packing: str, *, reordered: bool) -> PackedTensor:
    """A packed weight without memory, of the shape and dtype of `like`."""
    *outputs, inputs = stored_shape(like.shape, packing)
    weight = _FORMATS[packing.removesuffix(TRANSPOSED)].empty((math.prod(outputs), inputs), device="meta")
    if reordered and "order" in weight.named_tensors():
        order = weight["order"].new_empty(math.prod(like.shape[:-2]), inputs)
        weight = weight.format.weight(weight.shape, **weight.named_tensors() | {"order": order})
    return PackedTensor.holding(weight, like.shape, like.dtype, packing.endswith(TRANSPOSED))


def join(name: str, tensors: Mapping[str, Tensor], like: PackedTensor) -> PackedTensor:
    """The reverse of `split`, given the weight's `outline`."""
    weight, device = like.as_weight(), tensors[name].device
    parts = {
        part: tensors[_key(name, part)].detach().to(device, empty.dtype).view(empty.shape)
        if empty.numel()
        else torch.empty_like(empty, device=device)
        for part, empty in weight.named_tensors().items()
    }
    if "order" in parts and (parts["order"].sort().values != torch.arange(weight.inputs, device=device)).any():
        raise ValueError(f"fastdecode: {_key(name, 'order')} is damaged: it must list each column once")
    for part, tensor in parts.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ValueError(f"fastdecode: {_key(name, part)} is damaged: it holds nan or inf")
    return PackedTensor.holding(weight.format.weight(weight.shape, **parts), like.shape, like.dtype, like.transposed)


class Entry(NamedTuple):
    """What a file's header says of one tensor."""

    file: str
    shape: tuple[int, ...]
    dtype: str


def read_headers(files: Iterable[str]) -> dict[str, Entry]:
    entries = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    tensor = opened.get_slice(name)
                    entries[name] = Entry(file=file, shape=tuple(tensor.get_shape()), dtype=tensor.get_dtype())
        except SafetensorError as error:
            raise ValueError(f"fastdecode: {file} is cut short, or is no safetensors file: {error}") from None
    return entries
