"""Finds a PEFT adapter among a checkpoint's files, and loads it whole or raises."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from fastdecode.checkpoints.location import ADAPTER_CONFIG, Location, read_json
from fastdecode.checkpoints.stock import check_report
from fastdecode.errors import CheckpointError


def find_adapter(location: Location) -> Path | None:
    """The adapter's config, if there is one."""
    with suppress(OSError):  # reading the model's config says what is wrong
        if config := location.find(ADAPTER_CONFIG):
            return config
    for weights in map(location.label, ("adapter_model.safetensors", "adapter_model.bin")):
        if os.path.isfile(weights):
            raise CheckpointError(weights, f"there is no {ADAPTER_CONFIG} beside it")
    return None


def base_of(location: Location, adapter: Path) -> str | None:
    """The name of the adapter's base model, or None if the model is in the adapter's folder.

    As in transformers, the base that an adapter on the Hub names is used even if its repository has a config.json.
    """
    if os.path.isdir(location.name) and location.find("config.json"):
        return None
    if not isinstance(base := read_json(adapter).get("base_model_name_or_path"), str) or not base:
        raise CheckpointError(adapter, "it has no base_model_name_or_path, and there is no model beside it")
    return None if base == location.name else base


def load_adapter(model: Any, location: Location, name: str | None) -> None:
    """Add the adapter to `model` under `name`, and raise for a tensor that is left over, missing or misshapen."""
    where = dict(location.hub)
    name_or_folder = location.name
    if os.path.isdir(name_or_folder):  # transformers 5.17 looks for a local adapter in no subfolder
        name_or_folder = os.path.join(name_or_folder, where.pop("subfolder"))
    # PEFT saves DoRA's magnitudes without the last part of their name, and transformers doesn't put it back.
    magnitudes = f"lora_magnitude_vector.{name or 'default'}"
    renames = [*get_model_conversion_mapping(model), WeightRenaming(f"{magnitudes}$", f"{magnitudes}.weight")]
    options = {"adapter_kwargs": where, "weight_mapping": renames, "ignore_mismatched_sizes": True}
    report = model.load_adapter(name_or_folder, name, **options).to_dict()
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for key, tensor in tensors.items() if key not in report["missing_keys"]}
    report["missing_keys"] = [key for key in report["missing_keys"] if id(tensors[key]) not in loaded]  # or it is tied
    check_report(model, report, None, f"the adapter in {location.name}")
