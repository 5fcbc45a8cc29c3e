"""`Location`, which finds a checkpoint's files in a folder or on the Hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import cached_file

from fastdecode.errors import CheckpointError
from fastdecode.families import multimodal

# The arguments of `from_pretrained` that say where the files are, with their defaults.
HUB_ARGUMENTS: dict[str, Any] = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": "main",
    "subfolder": "",
    "token": None,
}
ADAPTER_CONFIG = "adapter_config.json"
SIDECAR = "hf_quant_config.json"  # ModelOpt's settings
# Offline, a file that isn't in the cache counts as absent.
_NONE_IF_ABSENT = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(path, f"it is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise CheckpointError(path, f"it holds a {type(content).__name__}, expected a JSON object")
    return content


@dataclass(frozen=True)
class Location:
    name: str
    hub: dict[str, Any]  # has the keys of HUB_ARGUMENTS

    def label(self, file: str) -> str:
        """What an error calls one of the files."""
        return os.path.join(self.name, self.hub["subfolder"], file)

    def find(self, file: str) -> Path | None:
        """The file on disk, downloaded if need be, or None if the checkpoint has no such file."""
        found = cached_file(self.name, file, **self.hub, **_NONE_IF_ABSENT)
        return None if found is None else Path(found)


def auto_class(config: Any) -> Any:
    """The Auto class that builds the whole model of `config`. For a multimodal one, that includes its encoders."""
    return AutoModelForImageTextToText if config.model_type in multimodal.TYPES else AutoModelForCausalLM
