"""The arguments of `patch`. Pickles of patched models hold these fields' names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    compile: bool | None = None
    max_length: int | None = None
    strict: bool = False
    prefix_cache_bytes: int = 0
