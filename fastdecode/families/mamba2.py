"""Mamba2: nothing but Mamba2 mixers."""

from typing import Any

from fastdecode.blocks.decoder import Decoder
from fastdecode.families import mamba, parts


def read(model: Any) -> Decoder:
    return mamba.read(model, parts.mamba2)
