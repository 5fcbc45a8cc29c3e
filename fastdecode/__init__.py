"""fastdecode: Hugging Face models that generate at the speed of the hardware, with the same answers."""

from fastdecode import ops
from fastdecode.hf.api import explain, patch, unpatch, warmup
from fastdecode.hf.cache import Cache

__all__ = ["Cache", "explain", "ops", "patch", "unpatch", "warmup"]
