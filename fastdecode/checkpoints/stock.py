"""Loads a checkpoint through `from_pretrained`, and raises where that would only warn of missing or unused tensors."""

from typing import Any

import torch
from transformers.utils import is_accelerate_available

from fastdecode.checkpoints.errors import CheckpointError
from fastdecode.checkpoints.files import open_files
from fastdecode.checkpoints.names import name_in_files, pass_over
from fastdecode.checkpoints.source import Source, auto_class


def load_stock(source: Source, config: Any, arguments: dict[str, Any]) -> Any:
    elsewhere = arguments.get("use_safetensors") is False or arguments.get("gguf_file") or source.hub["force_download"]
    files = None if elsewhere else open_files(source, arguments.get("variant"))
    device = None
    if isinstance(arguments.get("device_map"), torch.device) and not is_accelerate_available():
        device = arguments.pop("device_map")
    resizing = arguments.get("ignore_mismatched_sizes")
    arguments |= source.hub | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = auto_class(config).from_pretrained(source.name, **arguments)

    def error(name: str, problem: str) -> CheckpointError:
        key = name_in_files(name, files)
        return files.error(key, problem) if files else CheckpointError(source.name, f"{key} {problem}")

    pass_over(model, (name_in_files(name, files) for name in report["unexpected_keys"]), files, source.name)
    for name in sorted(report["missing_keys"]):
        raise error(name, "is missing")
    for name, found, expected in () if resizing else sorted(report["mismatched_keys"]):
        raise error(name, f"has the shape {list(found)}, expected {list(expected)}")
    return model if device is None else model.to(device)
