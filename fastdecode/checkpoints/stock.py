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
from fastdecode.checkpoints.names import name_in_files, pass_over
from fastdecode.checkpoints.source import ADAPTER_CONFIG, Source, auto_class
from fastdecode.errors import CheckpointError


def files_for_stock(source: Source, arguments: dict[str, Any]) -> Files | None:
    """The safetensors files that `from_pretrained` will read, or None if it will read or download others."""
    elsewhere = arguments.get("use_safetensors") is False or arguments.get("gguf_file") or source.hub["force_download"]
    return None if elsewhere else open_files(source, arguments.get("variant"))


def check_report(model: Any, report: dict[str, Any], files: Files | None, source: str, resizing: bool = False) -> None:
    """Raise for the first tensor that transformers' report of a load lists as unexpected, missing or misshapen."""

    def error(name: str, problem: str) -> CheckpointError:
        key = name_in_files(name, files)
        return files.error(key, problem) if files else CheckpointError(source, f"{key} {problem}")

    pass_over(model, (name_in_files(name, files) for name in report["unexpected_keys"]), files, source)
    for name in sorted(report["missing_keys"]):
        raise error(name, "is missing")
    for name, found, expected in () if resizing else sorted(report["mismatched_keys"]):
        raise error(name, f"has the shape {list(found)}, expected {list(expected)}")


@contextmanager
def _without_adapter(source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """A name and arguments by which `from_pretrained` finds the model's files, and no adapter beside them.

    If it loaded an adapter, it would report on that alone.
    """
    where = source.hub | {"adapter_kwargs": {"subfolder": "no-adapter"}}
    if not os.path.isfile(os.path.join(source.name, ADAPTER_CONFIG)):
        yield source.name, where
        return
    # transformers 5.17 looks in a local folder itself, whatever the subfolder. So it gets one with only the code.
    with tempfile.TemporaryDirectory() as other:
        for file in Path(source.name).glob("*.py"):
            shutil.copy(file, other)
        yield other, where | {"subfolder": os.path.abspath(source.label(""))}


def load_stock(source: Source, config: Any, files: Files | None, arguments: dict[str, Any]) -> Any:
    """The model alone, without any adapter."""
    device = None
    if isinstance(arguments.get("device_map"), torch.device) and not is_accelerate_available():
        device = arguments.pop("device_map")
    resizing = bool(arguments.get("ignore_mismatched_sizes"))
    arguments |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with _without_adapter(source) as (name, where):
        model, report = auto_class(config).from_pretrained(name, **arguments | where)
    for module in model.modules():
        if getattr(module, "name_or_path", None) == name:
            module.name_or_path = module.config.name_or_path = source.name
    check_report(model, report, files, source.name, resizing)
    return model if device is None else model.to(device)
