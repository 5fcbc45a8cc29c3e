"""Makes a Hugging Face transformers model generate at the speed of the hardware, with the same answers."""

from fastdecode import extend, ops
from fastdecode.hf.api import clear_prefix_cache, explain, patch, unpatch, warmup
from fastdecode.hf.cache import Cache
from fastdecode.hf.load import load
from fastdecode.hf.quantize import quantize
from fastdecode.hf.score import score
from fastdecode.hf.steer import steer

__all__ = [
    "Cache",
    "clear_prefix_cache",
    "explain",
    "extend",
    "load",
    "ops",
    "patch",
    "quantize",
    "score",
    "steer",
    "unpatch",
    "warmup",
]
