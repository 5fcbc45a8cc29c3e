"""Keeps count of what ran, and warns once about each thing that ran slowly."""

import warnings
from collections import Counter


class Report:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.fast_calls = 0
        self.captures = 0
        self.drafted_tokens = self.accepted_tokens = self.reused_tokens = 0
        self.fallbacks: Counter[str] = Counter()
        self._warned: set[str] = set()

    def note_drafts(self, drafted: int, accepted: int) -> None:
        self.drafted_tokens += drafted
        self.accepted_tokens += accepted

    def warn(self, message: str) -> None:
        if message not in self._warned:
            warnings.warn(f"fastdecode: {message}", stacklevel=2)
            self._warned.add(message)

    def fall_back(self, cause: str, instead: str = "stock transformers code") -> None:
        if self.strict:
            raise RuntimeError(
                f"fastdecode: {cause}. With strict=True that is an error; otherwise {instead} would run."
            )
        self.fallbacks[cause] += 1
        self.warn(f"falling back to {instead}, because {cause}")
