"""Keeps count of what ran, and warns once about each thing that ran slowly."""

import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Report:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.fast_calls = 0
        self.stock_loop_calls = 0
        self.captures = 0
        self.drafted_tokens = self.accepted_tokens = self.reused_tokens = 0
        self.fallbacks: Counter[str] = Counter()
        self.tracebacks: dict[str, str] = {}  # of the fallbacks that an error caused
        self.picks: Counter[str] = Counter()  # calls, by where their tokens were picked
        self.seconds: dict[str, float] = {}  # of the host, by phase of getting ready
        self._warned: set[str] = set()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - began

    def warn(self, message: str) -> None:
        if message not in self._warned:
            warnings.warn(f"fastdecode: {message}", stacklevel=2)
            self._warned.add(message)

    def fall_back(self, cause: str, instead: str = "stock transformers code", error: Exception | None = None) -> None:
        if error is not None:
            cause += f" ({type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')})"
            self.tracebacks[cause] = "".join(traceback.format_exception(error))
        if self.strict:
            raise RuntimeError(
                f"fastdecode: {cause}. With strict=True that is an error; otherwise {instead} would run."
            ) from error
        self.fallbacks[cause] += 1
        self.warn(f"falling back to {instead}, because {cause}")
