"""Turns a `device_map` into a device for each of a packed checkpoint's tensors."""

import copy
from typing import Any

import torch
from torch import nn

from fastdecode.checkpoints.filling import replace_parameters
from fastdecode.checkpoints.names import StoredExperts
from fastdecode.checkpoints.parameters import Checkpoint
from fastdecode.quantization.tensor import PackedTensor

AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")

DeviceMap = dict[str, torch.device]  # by the name of a module or a parameter; "" is the whole model


def _as_stored(model: Any, checkpoint: Checkpoint) -> Any:
    """A copy on the meta device whose quantised parameters are as large as in the files, for accelerate to measure."""
    resized = copy.deepcopy(model)
    sized = {}
    for name, place in checkpoint.places.items():
        pieces = list(place.pieces.values()) if isinstance(place, StoredExperts) else [place]
        if len(pieces[0].keys) > 1:
            nbytes = sum(checkpoint.files.on_meta(key).nbytes for piece in pieces for key in piece.keys.values())
            if within := pieces[0].within:
                nbytes = nbytes * len(within[0]) // within[1]
            codes = torch.empty(nbytes, dtype=torch.uint8, device="meta")
            sized[id(resized.get_parameter(name))] = nn.Parameter(codes, requires_grad=False)
    replace_parameters(resized, sized)
    return resized


def _automatic(model: Any, checkpoint: Checkpoint, strategy: str, max_memory: Any) -> dict[str, Any]:
    if max_memory is None and torch.cuda.device_count() < 2:
        return {"": "cuda" if torch.cuda.is_available() else "cpu"}
    import accelerate

    resized, whole = _as_stored(model, checkpoint), {"no_split_module_classes": list(model._no_split_modules or ())}
    if strategy != "sequential":
        max_memory = accelerate.utils.get_balanced_memory(
            resized, max_memory, low_zero=strategy == "balanced_low_0", **whole
        )
    return accelerate.infer_auto_device_map(resized, max_memory, **whole)


def _device(place: Any) -> torch.device:
    return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)


def resolve(model: Any, checkpoint: Checkpoint, device_map: Any, max_memory: Any) -> DeviceMap:
    if device_map in AUTOMATIC:
        device_map = _automatic(model, checkpoint, device_map, max_memory)
    elif not isinstance(device_map, dict):
        device_map = {"": torch.get_default_device() if device_map is None else device_map}
    places = {name: "disk" if place == "disk" else _device(place).type for name, place in device_map.items()}
    kinds = set(places.values())
    if "disk" in kinds or len(kinds) > 1:
        offloaded = next(name for name, kind in places.items() if kind == ("disk" if "disk" in kinds else "cpu"))
        raise ValueError(
            f"fastdecode: quantised weights can't be offloaded, but the device_map puts {offloaded or 'the model'} on "
            f"{places[offloaded]!r}. The whole model must fit on the GPUs, or be on the CPU."
        )
    return {name: _device(place) for name, place in device_map.items()}


def device_of(name: str, device_map: DeviceMap) -> torch.device:
    """The device of the innermost entry of the map that covers `name`."""
    entry = name
    while entry and entry not in device_map:
        entry = entry.rpartition(".")[0]
    if entry not in device_map:
        raise ValueError(f"fastdecode: the device_map has no device for {name}")
    return device_map[entry]


def dispatch(model: Any, device_map: DeviceMap) -> None:
    """Give the model accelerate's hooks, with which its ordinary forward moves from device to device."""
    if len(set(device_map.values())) == 1:
        return
    import accelerate

    packed = {
        (module, name): parameter
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if isinstance(parameter, PackedTensor)
    }
    for module, name in packed:  # they are in place already, and accelerate would rebuild them as plain parameters
        module._parameters[name] = None
    accelerate.dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)
    for (module, name), parameter in packed.items():
        module._parameters[name] = parameter
