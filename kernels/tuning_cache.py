"""Tuned choices on disk: one JSON file for each GPU and version. A missing or damaged file is ignored."""

import contextlib
import functools
import hashlib
import json
import os
import uuid
from pathlib import Path

import torch
import triton


def _directory() -> Path:
    if chosen := os.environ.get("FASTDECODE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fastdecode"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def identity(device: torch.device) -> dict[str, str]:
    """What a choice is valid for. The kernels' version is a digest of their source."""
    card = device.type
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        card = f"{properties.name}, {properties.multi_processor_count} multiprocessors"
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return {"card": card, "torch": str(torch.__version__), "triton": triton.__version__, "kernels": _digest(source)}


class Choices:
    """The name of the fastest candidate for each shape. The file is read once, and again only to add to it."""

    def __init__(self, valid_for: dict[str, str]) -> None:
        self._identity = valid_for
        self.path = _directory() / f"tuning-{_digest(json.dumps(valid_for).encode())}.json"
        self.names = self._read()

    def _read(self) -> dict[str, str]:
        try:
            stored = json.loads(self.path.read_bytes())
            return dict(stored["choices"]) if stored["identity"] == self._identity else {}
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return {}

    def add(self, shape: str, name: str) -> None:
        """Store a choice, along with those that other processes have added. The file is replaced atomically."""
        self.names = {**self.names, **self._read(), shape: name}
        draft = self.path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({"identity": self._identity, "choices": self.names}, indent=1))
            draft.replace(self.path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()


@functools.cache
def choices(device: torch.device) -> Choices:
    return Choices(identity(device))
