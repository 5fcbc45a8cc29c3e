"""The files that one stage writes as it goes, so that a stage that dies loses nothing."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
KINDS = ("jsonl", "plan.jsonl", "stdout.txt", "stderr.txt", "tracebacks.txt", "tally.jsonl", "svg")

# Keys with a meaning: "faults" says what is wrong, "note" why the row was not measured in full, "target" and "met" what
# speed was hoped for, and "table" under which heading the row is shown. A list of rows is a table of its own.
Row = dict[str, Any]


@functools.cache
def shape_names() -> list[str]:
    return list(json.loads((ROOT / "fastdecode/measure/shapes.json").read_text()))


def as_toy(value: Any) -> Any:
    """Mark each row, and each name of a shape, so that no line of a rehearsal can be taken for a measurement."""
    if isinstance(value, dict):
        return {"size": "toy"} | {key: as_toy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_toy(item) for item in value]
    if isinstance(value, str):
        return re.sub(f"(?<!toy )({'|'.join(map(re.escape, shape_names()))})", r"toy \1", value)
    return value


def describe(row: Row) -> str:
    return ", ".join(f"{key}: {value}" for key, value in row.items())


@dataclass(frozen=True)
class Records:
    folder: Path
    stage: str
    toy: bool

    @property
    def label(self) -> str:
        """The stem of the files' names. A rehearsal has its own, so that it never mixes with a real run."""
        return f"toy-{self.stage}" if self.toy else self.stage

    def path(self, kind: str) -> Path:
        return self.folder / f"{self.label}.{kind}"

    def clear(self) -> None:
        for kind in KINDS:
            self.path(kind).unlink(missing_ok=True)

    def text(self, kind: str) -> str:
        return self.path(kind).read_text("utf-8", errors="replace") if self.path(kind).exists() else ""

    def read(self, kind: str = "jsonl") -> list[Row]:
        """The rows so far, without a last line that was cut off."""
        return [json.loads(line) for line in self.text(kind).split("\n")[:-1]]

    def add(self, row: Row, kind: str = "jsonl") -> None:
        self._append(kind, json.dumps(as_toy(row) if self.toy else row) + "\n")

    def add_traceback(self, row: Row, traceback: str) -> None:
        self._append("tracebacks.txt", f"==== {describe(as_toy(row) if self.toy else row)}\n{traceback}\n")

    def _append(self, kind: str, text: str) -> None:
        with self.path(kind).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)
