"""The steps around transformers' reading of a saved quantised model: making room for the parts, and joining them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fastdecode.hf.stored_weights import DTYPE_NAMES, Entry, FastdecodeConfig, join, outline, read_headers, split
from fastdecode.quantization.tensor import PackedTensor

NO_OFFLOADING = (
    "fastdecode: quantised weights can't be offloaded. Give a device_map that keeps the whole model on the CPU, or the "
    "whole model on GPUs."
)


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def _check(name: str, entry: Entry, expected: Tensor, *, is_part: bool) -> None:
    """transformers casts any dtype, and 5.17 checks no shape in a quantised checkpoint."""
    dtype = DTYPE_NAMES[expected.dtype] if is_part else "floats"
    fits = entry.dtype == dtype if is_part else entry.dtype.startswith(("F", "BF")) or not expected.is_floating_point()
    if entry.shape != expected.shape or not fits:
        raise ValueError(
            f"fastdecode: {name} in {entry.file} is {entry.dtype} of shape {entry.shape}, but config.json calls for "
            f"{dtype} of shape {tuple(expected.shape)}"
        )


def make_room(model: Any, config: FastdecodeConfig, files: Sequence[str] | None) -> dict[str, PackedTensor]:
    """Put each packed weight's stored parts in its place, in a model on the meta device, and check the files' headers.

    Returns the outlines of those weights. A class other than the saved one may lack the head, or have its own.
    """
    if not files:
        raise ValueError("fastdecode: a quantised model loads from its safetensors files, and not from a state_dict")
    if getattr(model.config, "distributed_config", None) is not None:
        raise ValueError("fastdecode: from_pretrained can't shard quantised weights. Use fastdecode.load.")
    plain, prefix = model.state_dict(), f"{model.base_model_prefix}."
    whole = type(model).__name__ in (model.config.architectures or ())

    def own_name(name: str) -> str:
        return name.removeprefix(prefix) if model.base_model is model else name

    parts: dict[str, Tensor] = {}
    outlines, reordered = {}, set(config.reordered)
    for packing, names in config.formats.items():
        for stored in names:
            if (name := own_name(stored)) in plain and plain[name].dim() > 1:
                outlines[name] = outline(plain[name], packing, reordered=stored in reordered)
                parts |= split(name, outlines[name])
            elif whole:
                raise ValueError(f"fastdecode: config.json lists {stored}, which is no matrix of this model")

    entries, expected = {own_name(name): entry for name, entry in read_headers(files).items()}, plain | parts
    optional = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    for name, tensor in expected.items():
        if name in entries:
            _check(name, entries[name], tensor, is_part=name in parts)
        elif name in parts or (whole and name not in optional):
            where = files[0] if len(files) == 1 else f"the shards in {os.path.dirname(files[0])}"
            raise ValueError(f"fastdecode: {name} is missing from {where}")
    if whole and (extra := next((name for name in entries if name not in expected), None)):
        raise ValueError(f"fastdecode: {extra} in {entries[extra].file} has no place in this model")

    for name, part in parts.items():
        module, attribute = _place(model, name)
        if name in outlines:
            setattr(module, attribute, nn.Parameter(part, requires_grad=False))
        else:
            module.register_buffer(attribute, part)
    return outlines


def assemble(model: nn.Module, outlines: Mapping[str, PackedTensor]) -> None:
    """Turn the parts that transformers has read into packed weights, without copying them."""
    packed = {}
    for name, like in outlines.items():
        places = {key: _place(model, key) for key in split(name, like)}
        tensors = {key: getattr(*place) for key, place in places.items()}
        if any(tensor.is_meta for tensor in tensors.values()):
            raise ValueError(NO_OFFLOADING)
        packed[name] = id(tensors[name]), nn.Parameter(join(name, tensors, like), requires_grad=False)
        for key in places.keys() - {name}:
            delattr(*places[key])
    replace(model, dict(reversed(packed.values())))  # this reaches tied weights
    for name, (_, weight) in packed.items():  # transformers ties equal codes, even if their scales differ
        setattr(*_place(model, name), weight)


def replace(model: nn.Module, by_id: Mapping[int, nn.Parameter]) -> None:
    """Replace parameters wherever they are used."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if id(parameter) in by_id:
            setattr(*_place(model, name), by_id[id(parameter)])
