"""Gives a model on the meta device its buffers and parameters."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from fastdecode.checkpoints.cuts import Cut
from fastdecode.checkpoints.names import name_in_files
from fastdecode.checkpoints.parameters import Checkpoint
from fastdecode.quantization.tensor import PackedTensor


def owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor `name`, and the tensor's name in that module."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def replace_parameters(model: nn.Module, by_id: Mapping[int, nn.Parameter]) -> None:
    """Replace parameters, given by their ids, under all their names."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if id(parameter) in by_id:
            setattr(*owner(model, name), by_id[id(parameter)])


def _compute_buffers(model: Any, device_of: Callable[[str], torch.device], cuts: Mapping[str, Cut]) -> None:
    """Run the model's own initialisation for the buffers that no checkpoint holds, such as RoPE's frequencies."""
    stored = model.state_dict(keep_vars=True)
    for tensor in stored.values():
        tensor._is_hf_initialized = True  # so that transformers' initialisation leaves it alone
    names = [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in stored]
    for name in names:
        like = model.get_buffer(name)
        setattr(*owner(model, name), torch.full_like(like, torch.nan if like.is_floating_point() else 0, device="cpu"))
    if names:
        model.initialize_weights()
    for name in names:
        if (buffer := model.get_buffer(name)).isnan().any():
            raise ValueError(f"fastdecode: {type(model).__name__}._init_weights doesn't compute its buffer {name}")
        setattr(*owner(model, name), (cuts[name].of(buffer) if name in cuts else buffer).to(device_of(name)))


def is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two weights, packed or plain, would be stored alike."""
    if isinstance(one, PackedTensor) and isinstance(other, PackedTensor):
        return one.packing == other.packing and all(map(torch.equal, one.parts, other.parts))
    return not isinstance(one, PackedTensor) and not isinstance(other, PackedTensor) and torch.equal(one, other)


def _untie(model: Any, names: list[str]) -> None:
    """Untie weights to which the files give different values, as when only the head is quantised."""
    for name in names:
        model.all_tied_weights_keys.pop(name, None)
    if not model.all_tied_weights_keys:
        model.config.tie_word_embeddings = False


def fill(model: Any, checkpoint: Checkpoint, device_of: Callable[[str], torch.device], cuts: Mapping[str, Cut]) -> None:
    """Read each tensor, or only its part if it has one of `cuts`. Tied weights go to their first name's device."""
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        _compute_buffers(model, device_of, cuts)
        _read_parameters(model, checkpoint, device_of, cuts)


def _read_parameters(
    model: Any, checkpoint: Checkpoint, device_of: Callable[[str], torch.device], cuts: Mapping[str, Cut]
) -> None:
    on_meta = model.state_dict(keep_vars=True)
    tied: dict[int, list[str]] = defaultdict(list)
    for name, like in on_meta.items():
        tied[id(like)].append(name)
    for names in tied.values():
        if not any(name in checkpoint.places for name in names):
            raise checkpoint.files.error(name_in_files(names[0], checkpoint.files), "is missing")
    # The largest come first, while there is the most room for their temporary copies.
    for names in tqdm(sorted(tied.values(), key=lambda names: -on_meta[names[0]].numel()), desc="Loading weights"):
        first = None
        for name in sorted(names, key=lambda name: name not in checkpoint.places):
            value: Any = first
            if name in checkpoint.places:
                value = checkpoint.parameter(name, device_of(names[0]), cuts.get(name))
                if isinstance(like := on_meta[name], nn.Parameter):
                    value = nn.Parameter(value, like.requires_grad and not isinstance(value, PackedTensor))
                value._is_hf_initialized = True
                if first is None:
                    first = value
                elif is_same(first, value):
                    value = first
                else:
                    _untie(model, names)
            assert value is not None, "stored names come first"
            setattr(*owner(model, name), value)
