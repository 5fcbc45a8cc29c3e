"""Checks the weights that `from_pretrained` has loaded from a quantised checkpoint, and adopts those still packed."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fastdecode.checkpoints.converters import ACTIVATION_PARTS, WEIGHT_PARTS, convert
from fastdecode.checkpoints.converters.scheme import Scheme, read_scheme
from fastdecode.checkpoints.files import open_files
from fastdecode.checkpoints.location import HUB_ARGUMENTS, SIDECAR, Location, read_json
from fastdecode.checkpoints.names import Stored, StoredExperts
from fastdecode.checkpoints.parameters import Checkpoint, looks_like_codes
from fastdecode.errors import BadPart, CheckpointError, Unsupported
from fastdecode.guard.origin import defining_class, source_of, within
from fastdecode.quantization.tensor import PackedTensor

_GARBAGE = 0.5  # a relative error larger than any fine-tuning causes
_ROUNDING = 0.02  # a relative error larger than expanding to 16 bits causes
_ROWS = 1024  # compared at a time


def _refuse(name: str, problem: str) -> Unsupported:
    return Unsupported(
        f"fastdecode: from_pretrained has loaded {name} wrongly from this quantised checkpoint: {problem}. Load the "
        "model with fastdecode.load instead."
    )


def packed_modules(model: Any) -> dict[str, PackedTensor]:
    """The weights of compressed-tensors' modules, by the modules' names, or {} unless the kernels can read them all."""
    if "ct_decompress_hook" not in vars(model):  # the first forward expands the weights, and removes this
        return {}
    found, dtype = {}, model.dtype
    with suppress(BadPart, CheckpointError):
        scheme = read_scheme(model.config.quantization_config.to_dict())
        for name, module in model.named_modules():
            if getattr(module, "quantization_scheme", None) is None or not _has_codes(module):
                continue
            wrapper = getattr(vars(module).get("forward"), "__func__", None)
            if scheme is None or type(module) is not nn.Linear or not within(source_of(wrapper), "compressed_tensors"):
                return {}
            parts = {key: value.detach() for key, value in module.named_parameters() if key != "bias"}
            if any(part.is_meta for part in parts.values()):
                return {}
            shape, device = (module.out_features, module.in_features), next(iter(parts.values())).device
            weight = convert({key: part.cpu() for key, part in parts.items()}, shape, scheme)
            found[name] = PackedTensor.holding(weight.map(lambda part, to=device: part.to(to)), shape, dtype)  # type: ignore[misc]
        return found
    return {}


def _has_codes(module: nn.Module) -> bool:
    return "weight_scale" in module._parameters


def take_over(model: Any, weights: dict[str, PackedTensor]) -> None:
    """Make the modules plain linear layers with these weights, and remove all that compressed-tensors has added."""
    for name, module in model.named_modules():
        if vars(module).pop("quantization_scheme", None) is None:
            continue
        for key in ("forward", "quantization_status"):
            vars(module).pop(key, None)
        for key in (*(WEIGHT_PARTS if name in weights else ()), *ACTIVATION_PARTS):
            module._parameters.pop(key, None)
        if name in weights:
            module.weight = nn.Parameter(weights[name], requires_grad=False)
    vars(model).pop("ct_decompress_hook").remove()
    for key in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(key, None)
    vars(model.config).pop("_is_quantized", None)


def _checkpoint(model: Any) -> Checkpoint | None:
    """The files that the model came from, if they are on this machine and in a format that `load` reads itself."""
    location = Location(str(model.config.name_or_path), HUB_ARGUMENTS | {"local_files_only": True})
    if not location.name:
        return None
    with suppress(OSError, ValueError):
        sidecar, config = location.find(SIDECAR), location.find("config.json")
        settings = read_json(sidecar) if sidecar else read_json(config).get("quantization_config") if config else None
        scheme: Scheme | None = read_scheme(settings) if settings else None
        if scheme and (files := open_files(location)):
            plain = copy.copy(model.config)
            vars(plain).pop("quantization_config", None)
            with torch.device("meta"):
                return Checkpoint(defining_class(model)._from_config(copy.deepcopy(plain)), files, scheme)  # type: ignore[attr-defined]
    return None


def _row_blocks(weight: Tensor) -> Iterator[Tensor]:
    """A matrix, or the first of a stack, in blocks of rows."""
    for first in range(0, weight.shape[-2], _ROWS):
        rows = slice(first, min(weight.shape[-2], first + _ROWS))
        yield (weight.rows(rows) if isinstance(weight, PackedTensor) else weight.flatten(0, -2)[rows]).float().cpu()


def _error(ours: Tensor, stored: Tensor) -> float:
    pairs = [
        ((one - other).square().sum(), other.square().sum())
        for one, other in zip(_row_blocks(ours), _row_blocks(stored), strict=True)
    ]
    wrong, whole = map(sum, zip(*pairs, strict=True))
    return float(wrong / max(whole, 1e-30)) ** 0.5


def check_weights(model: Any) -> None:
    """Raise `Unsupported` if stock has dropped or misplaced a checkpoint's scales.

    One weight of each kind that stock has expanded is compared with the files.
    """
    if getattr(getattr(model.config, "quantization_config", None), "quant_method", None) == "fastdecode":
        return
    weights = {
        name: each.detach() for name, each in model.named_parameters() if each.dim() in (2, 3) and not each.is_meta
    }
    unread = isinstance(getattr(model.config, "quantization_config", None), dict)  # by any quantizer
    for name, weight in weights.items():
        if unread and looks_like_codes(name, weight):
            raise _refuse(name, "its scales were dropped")
    if (checkpoint := _checkpoint(model)) is None:
        return
    for name in (name for name, module in model.named_modules() if _has_codes(module)):
        if isinstance(place := checkpoint.places.get(f"{name}.weight"), Stored) and len(place.keys) == 1:
            raise _refuse(name, "the files hold it unquantised, and it was left with random values")
    seen = set()
    for name, weight in weights.items():
        place = checkpoint.places.get(name)
        stored = next(iter(place.pieces.values())) if isinstance(place, StoredExperts) else place
        kind = (weight.shape, *name.split(".")[-2:])
        is_expanded = not isinstance(weight, PackedTensor) and weight.itemsize >= 2
        if stored is None or len(stored.keys) == 1 or not is_expanded or kind in seen:
            continue
        seen.add(kind)
        try:
            expected = checkpoint.parameter(name, torch.device("cpu"))
        except CheckpointError:
            continue
        if expected.shape != weight.shape:
            continue
        # Stock takes the size of FP8's blocks from the number of scales, which is wrong if the last block is partial.
        blocks = [(rule.rows or 1, rule.columns or 1) for rule in checkpoint.scheme.rules if rule.kind == "fp8"]
        ragged = any(size % block for rule in blocks for size, block in zip(weight.shape[-2:], rule, strict=True))
        if not _error(weight, expected) <= (_ROUNDING if ragged else _GARBAGE):
            raise _refuse(name, "its scales were dropped or misplaced, and it is not what the files hold")
