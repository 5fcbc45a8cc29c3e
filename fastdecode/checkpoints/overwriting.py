"""Decides what becomes of a folder's earlier files when a model or an adapter is saved over them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastdecode.checkpoints.source import ADAPTER_CONFIG, SIDECAR, read_json
from fastdecode.errors import CheckpointError

_WEIGHTS = re.compile(r"model(?:\.(.+?))?(?:-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index(?:\.(.+))?\.json")


def _field(file: Path, name: str) -> Any:
    """One entry of a JSON file, or None if the file is absent or damaged."""
    with suppress(OSError, CheckpointError):
        return read_json(file).get(name)
    return None


def _weights_by_variant(folder: Path) -> dict[str | None, set[str]]:
    """The safetensors files and indices of each variant, with the shards that an index lists under any name."""
    found: dict[str | None, set[str]] = {}
    present = {path.name for path in folder.iterdir() if path.is_file()}
    for name in present:
        if match := _WEIGHTS.fullmatch(name):
            homes = _field(folder / name, "weight_map") if name.endswith(".json") else None
            shards = {each for each in map(str, homes.values()) if each in present} if isinstance(homes, dict) else ()
            found.setdefault(match[1] or match[2], set()).update([name, *shards])
    return found


def check_no_adapter(folder: Path) -> None:
    """Refuse to put a whole model beside an adapter, which loading would add to it."""
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"fastdecode: {folder} holds an adapter, which loading would add to the saved model. Nothing was written. "
            f"Save to another folder, or move {ADAPTER_CONFIG} and the adapter's weights away."
        )


def stale_files(folder: Path, new: Path, variant: str | None) -> set[str]:
    """The files in `folder` that would hide or contradict those in `new`. Raises if the result could not be loaded."""
    if not (new / "config.json").exists():
        if (new / ADAPTER_CONFIG).exists() and not (new / "adapter_model.safetensors").exists():
            raise ValueError("fastdecode: an adapter in shards can't be loaded, so max_shard_size must exceed its size")
        return set()
    variants = _weights_by_variant(folder)
    stale = variants.pop(variant, set())
    others = sorted(name for names in variants.values() for name in names - stale)
    before, after = (_field(each / "config.json", "quantization_config") for each in (folder, new))
    has_sidecar = (folder / SIDECAR).exists()
    if others and (before != after or has_sidecar):
        raise ValueError(
            f"fastdecode: {folder} also holds {others[0]}, of another variant and quantisation. Variants share "
            "config.json, so that one would no longer load. Nothing was written. Save to another folder."
        )
    return stale | {SIDECAR} if has_sidecar else stale
