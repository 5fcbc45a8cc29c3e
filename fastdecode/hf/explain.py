"""The report that `explain` returns."""

import importlib.util
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fastdecode.errors import Obstacle
from fastdecode.hf.runtime import Runtime
from fastdecode.native import library


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str | None = None  # None while stock code would run
    captures: int = 0  # steps captured so far
    compilations: int = 0  # how many of those needed new compiled code
    cache_bytes: int = 0  # kept between calls; caches that the user holds are not counted
    fast_calls: int = 0  # of `generate`
    fallbacks: dict[str, int] = field(default_factory=dict)  # how often each cause came up
    text: str = ""

    def __repr__(self) -> str:
        return self.text

    def __contains__(self, words: str) -> bool:
        return words in self.text


def _missing() -> list[str]:
    triton = None if importlib.util.find_spec("triton") else "triton is not installed, so a GPU gets the reference ops"
    return [reason for reason in (library.why_missing(), triton) if reason]


def describe(model: Any, runtime: Runtime | None) -> Explanation:
    if runtime is None:
        return Explanation(text=f"fastdecode: this {type(model).__name__} is not patched")
    report, backend, cache_bytes = runtime.report, None, 0
    rows = []
    try:
        engine = runtime.engine(model)
    except (Obstacle, RuntimeError) as obstacle:
        rows.append(("backend", f"none, because {obstacle}"))
    else:
        backend, layout = engine.now.backend, engine.layout
        cache_bytes = sum(state.nbytes for state in engine.pool.idle)
        detail = f" ({library.variant()}, {library.threads()} threads)" if backend == "native" else ""
        rows.append(("backend", f"{backend}{detail}, {str(layout.dtype).removeprefix('torch.')} on {layout.device}"))
        if foreign := Counter(type(module).__name__ for module in engine.decoder.foreign_modules()):
            rows.append(("called as modules", ", ".join(f"{count} × {name}" for name, count in foreign.items())))
        for state, captures in list(engine.captures.items()):
            for sampled, capture in list(captures.items()):
                kind = "sampled" if sampled else "greedy"
                rows.append(("step", f"batch {state.batch}, capacity {state.capacity:,}, {kind}: {capture.method}"))
    rows.append(("captures", f"{report.captures}, of which {runtime.programs.compilations} compiled"))
    rows.append(("cache", f"{cache_bytes:,} bytes kept between calls"))
    rows.append(("fast calls", str(report.fast_calls)))
    rows += [("fallback", f"{cause} ({count}×)") for cause, count in report.fallbacks.items()] or [
        ("fallbacks", "none")
    ]
    rows += [("missing", reason) for reason in _missing()]
    text = "\n".join([f"fastdecode: {type(model).__name__}", *(f"  {label:<18}{value}" for label, value in rows)])
    counts = (report.captures, runtime.programs.compilations, cache_bytes, report.fast_calls)
    return Explanation(backend, *counts, dict(report.fallbacks), text)
