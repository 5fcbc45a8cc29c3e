"""Names the machine and its software, without holding the card."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from contextlib import suppress

_ASK = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
_PATIENCE_SECONDS = 30


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _card() -> str:
    """Ask a child process for the card's name. If that fails, so will the stages, whose logs keep the cause."""
    with suppress(subprocess.SubprocessError):
        command = [sys.executable, "-c", _ASK]
        answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=_PATIENCE_SECONDS, check=True)
        return answer.stdout.strip() or sys.exit(
            "torch finds no GPU. Use --rehearse to check the GPU path without one."
        )
    return "a card that torch could not name"


def describe(rehearsal: bool) -> str:
    device = "a rehearsal, with no GPU" if rehearsal else _card()
    versions = ", ".join(map(_version, ("torch", "triton", "transformers")))
    return f"{device}; {os.cpu_count()} {platform.machine()} cores; Python {platform.python_version()}, {versions}"
