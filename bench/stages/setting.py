"""What every stage is given: the device, whether sizes are real or toys, and a way to attempt its cases."""

import gc
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from bench.stages.records import Records, Row

if TYPE_CHECKING:
    import torch

Size = TypeVar("Size")
Attempt = tuple[Row, Callable[[], Row]]  # the columns that name a case, and what measures the rest


def _excused(row: Row, error: Exception) -> bool:
    """Whether the error is a lack of memory or a peer's failure, which counts as neither a fault nor a pass."""
    return type(error).__name__.endswith("MemoryError") or row.get("system", "").startswith("stock")


@dataclass
class Setting:
    records: Records
    toy: bool
    chosen_shapes: Sequence[str] | None
    exhaustive: bool
    deadline: float  # by time.monotonic, which all processes share
    _models: dict[object, Any] = field(default_factory=dict)  # at most one
    _bandwidth: float | None = None

    @property
    def shapes(self) -> Sequence[str]:
        from tests.rehearsal.models import PUBLISHED

        return self.chosen_shapes or PUBLISHED

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device("cpu" if self.toy else "cuda")

    def size(self, real: Size, small: Size) -> Size:
        """`real` on a GPU, and `small` in a rehearsal."""
        return small if self.toy else real

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def rows_of(self, stage: str) -> list[Row]:
        """What another stage has measured, in this run or in an earlier one into the same folder."""
        return replace(self.records, stage=stage).read()

    def model(self, shape: str, *, cut_down: bool = False, fresh: bool = False) -> Any:
        """Random bf16 weights; `cut_down` to one layer of each kind. Unless `fresh`, the last model may serve again."""
        import torch

        from fastdecode.measure.shapes import random_model
        from tests.rehearsal.models import shallow, toy

        if fresh or (shape, cut_down) not in self._models:
            self.drop_model()
            settings = toy(shape) if self.toy else shallow(shape) if cut_down else shape
            self._models[shape, cut_down] = random_model(settings, torch.bfloat16, self.device)
        return self._models[shape, cut_down]

    def drop_model(self) -> None:
        import torch

        self._models.clear()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def bandwidth(self) -> float:
        """Bytes a second, as the bandwidth stage found them if it has run."""
        from fastdecode.measure.bandwidth import read_bandwidth

        if self._bandwidth is None:
            found = [1e9 * row["GB/s"] for row in self.rows_of("bandwidth") if "GB/s" in row]
            self._bandwidth = found[0] if found else read_bandwidth(self.device, self.size(None, 1 << 22))
        return self._bandwidth

    def target(self, words: str, met: bool) -> Row:
        return {"target": words, "met": "not judged" if self.toy else met}

    def attempt_all(self, attempts: Sequence[Attempt]) -> Iterator[Row]:
        """Note which rows are planned, then measure them. A case that fails costs only its own row."""
        for row, _ in attempts:
            self.records.add(row, "plan.jsonl")
        for row, measure in attempts:
            yield self._attempt(row, measure)

    def _attempt(self, row: Row, measure: Callable[[], Row]) -> Row:
        try:
            measured = row | measure()
            faults = "; ".join(filter(None, [measured.get("faults"), *self._fallbacks(row)]))
            return measured | {"faults": faults} if faults else measured
        except Exception as error:
            self.records.add_traceback(row, traceback.format_exc())
            self._models.clear()  # it may be in any state
            first_line = str(error).strip().partition("\n")[0]
            return row | {"note" if _excused(row, error) else "faults": f"{type(error).__name__}: {first_line}"}

    def _fallbacks(self, row: Row) -> list[str]:
        """The model's fallbacks, as faults, because a figure from slower code would pass for the fast path's."""
        causes: list[str] = []
        for model in self._models.values():
            import fastdecode

            explanation = fastdecode.explain(model)
            print(explanation)
            causes += explanation.fallbacks
            for cause, text in explanation.tracebacks.items():
                self.records.add_traceback(row | {"fallback": cause}, text)
        return [f"fell back, because {cause}" for cause in causes]
