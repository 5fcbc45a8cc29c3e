"""Loads a checkpoint through `from_pretrained`, and raises where that would only warn of missing or unused tensors."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.utils import is_accelerate_available

from fastdecode.checkpoints.files import Files, open_files
from fastdecode.checkpoints.location import ADAPTER_CONFIG, Location, auto_class
from fastdecode.checkpoints.names import check_unused, name_in_files
from fastdecode.errors import CheckpointError


def files_for_stock(location: Location, arguments: dict[str, Any]) -> Files | None:
    """The safetensors files that `from_pretrained` will read, or None if it will read or download others."""
    elsewhere = (
        arguments.get("use_safetensors") is False or arguments.get("gguf_file") or location.hub["force_download"]
    )
    return None if elsewhere else open_files(location, arguments.get("variant"))


def check_report(model: Any, report: dict[str, Any], files: Files | None, label: str, resizing: bool = False) -> None:
    """Raise for the first tensor that transformers' report of a load lists as unexpected, missing or misshapen."""

    def error(name: str, problem: str) -> CheckpointError:
        key = name_in_files(name, files)
        return files.error(key, problem) if files else CheckpointError(label, f"{key} {problem}")

    check_unused(model, (name_in_files(name, files) for name in report["unexpected_keys"]), files, label)
    for name in sorted(report["missing_keys"]):
        raise error(name, "is missing")
    if report["mismatched_keys"] and not resizing:
        name, found, expected = min(report["mismatched_keys"])
        raise error(name, f"has the shape {list(found)}, expected {list(expected)}")


@contextmanager
def _without_adapter(location: Location) -> Iterator[tuple[str, dict[str, Any]]]:
    """A name and arguments by which `from_pretrained` finds the model's files, and no adapter beside them.

    If it loaded an adapter, it would report on that alone.
    """
    where = location.hub | {"adapter_kwargs": {"subfolder": "no-adapter"}}
    if not os.path.isfile(os.path.join(location.name, ADAPTER_CONFIG)):
        yield location.name, where
        return
    # transformers 5.17 looks in a local folder itself, whatever the subfolder. So it gets one with only the code.
    with tempfile.TemporaryDirectory() as other:
        for file in Path(location.name).glob("*.py"):
            shutil.copy(file, other)
        yield other, where | {"subfolder": os.path.abspath(location.label(""))}


def load_stock(location: Location, config: Any, files: Files | None, arguments: dict[str, Any]) -> Any:
    """Load the model, without any adapter that lies beside it."""
    device = None
    if isinstance(arguments.get("device_map"), torch.device) and not is_accelerate_available():
        device = arguments.pop("device_map")
    resizing = bool(arguments.get("ignore_mismatched_sizes"))
    arguments |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with _without_adapter(location) as (name, where):
        model, report = auto_class(config).from_pretrained(name, **arguments | where)
    for module in model.modules():
        if getattr(module, "name_or_path", None) == name:
            module.name_or_path = module.config.name_or_path = location.name
    check_report(model, report, files, location.name, resizing)
    return model if device is None else model.to(device)
