"""What every stage is given: the device, and whether sizes are real or toys."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench import report
from bench.rehearsal.models import PUBLISHED, toy
from fastdecode.measure import present
from fastdecode.measure.bandwidth import read_bandwidth
from fastdecode.measure.shapes import SHAPES, random_model


@dataclass(frozen=True)
class Setting:
    folder: Path
    toy: bool
    shapes: Sequence[str]
    exhaustive: bool

    @staticmethod
    def begin(folder: Path, toy: bool, shapes: Sequence[str] | None, exhaustive: bool) -> "Setting":
        if unknown := set(shapes or ()) - set(SHAPES):
            raise SystemExit(f"unknown shapes {sorted(unknown)}; the known ones are {', '.join(SHAPES)}")
        setting = Setting(folder, toy, shapes or PUBLISHED, exhaustive)
        warning = "A rehearsal at toy size: no figure here was measured on a GPU. " if toy else ""
        (folder / "machine.txt").write_text(warning + present.machine(setting.device))
        return setting

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.toy else "cuda")

    def size(self, real: int, small: int) -> int:
        return small if self.toy else real

    def model(self, shape: str, dtype: torch.dtype = torch.bfloat16) -> Any:
        self.tidy()
        return random_model(toy(shape) if self.toy else shape, dtype, self.device)

    def tidy(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def bandwidth(self) -> float:
        """Bytes a second, as the bandwidth stage found them if it has run."""
        rows = report.read_rows(self.folder, "bandwidth")
        return rows[0]["GB/s"] * 1e9 if rows else read_bandwidth(self.device, 1 << 22 if self.toy else None)

    def attempt(self, row: present.Row, measure: Callable[[], present.Row]) -> present.Row:
        """One case that fails costs only its own row. A lack of memory, or a peer's failure, is no fault of ours."""
        try:
            return row | measure()
        except Exception as error:
            excused = isinstance(error, torch.OutOfMemoryError) or row.get("system", "").startswith("stock")
            return row | {"note" if excused else "faults": f"{type(error).__name__}: {str(error)[:200]!r}"}
        finally:
            self.tidy()
