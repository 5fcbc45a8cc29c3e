"""Judges the stages of the GPU report, and gathers their rows into JSON, Markdown, plots and one archive."""

import io
import json
import tarfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from typing import Any

from bench.stages.process import CUT_OFF
from bench.stages.records import KINDS, Records, Row, describe

ARCHIVE = "report.tar.gz"
NOT_RUN = "not run"
PASSED, INCOMPLETE, FAILED = "passed", "INCOMPLETE", "FAILED"
TOY_WARNING = "A toy, on a CPU: no figure here says anything about a GPU or a published model."
LOG_BYTES = 8 << 20  # the most of one log in the archive, so that a runaway log can't make it late
_PLOTTED = "% of bandwidth"


@dataclass(frozen=True)
class Result:
    machine: str
    toy: bool
    stopped: str  # what kept the stage from its end
    seconds: int
    planned: list[Row]
    rows: list[Row]

    def faults(self) -> list[str]:
        crash = [] if self.stopped in ("", CUT_OFF, NOT_RUN) else [self.stopped]
        return crash + [row["faults"] for row in self.rows if row.get("faults")]

    def gaps(self) -> list[str]:
        gaps = [self.stopped] if self.stopped in (CUT_OFF, NOT_RUN) else []
        if len(self.rows) < len(self.planned):
            gaps.append(f"gave {len(self.rows)} of {len(self.planned)} rows")
        elif not self.rows and not self.stopped:
            gaps.append("gave no rows")
        return gaps + [row["note"] for row in self.rows if row.get("note")]

    def verdict(self) -> str:
        return FAILED if self.faults() else INCOMPLETE if self.gaps() else PASSED


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else " ".join(str(value).split()).replace("|", r"\|")


def _table(rows: Sequence[Row]) -> str:
    """A Markdown table. The one in fastdecode.measure would import torch, which this process avoids."""
    shown = (key for row in rows for key, value in row.items() if key != "table" and not isinstance(value, list))
    headers = list(dict.fromkeys(shown))
    lines = [headers, ["---"] * len(headers), *([_cell(row.get(key)) for key in headers] for row in rows)]
    widths = [min(60, max(map(len, column))) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _tables(rows: Sequence[Row]) -> list[str]:
    parts = []
    for heading in dict.fromkeys(row.get("table") for row in rows):
        own = [row for row in rows if row.get("table") == heading]
        parts += [f"### {heading}", _table(own)] if heading else [_table(own)]
        parts += [_table(value) for row in own for value in row.values() if value and isinstance(value, list)]
    return parts


def _section(label: str, result: Result) -> str:
    parts = [f"## {label}: {result.verdict()}, {result.seconds} s", result.machine]
    parts += [TOY_WARNING] if result.toy else []
    parts += _tables(result.rows)
    problems = list(dict.fromkeys(result.faults() + result.gaps()))
    problems += [f"not reached: {describe(row)}" for row in result.planned[len(result.rows) :]]
    parts += ["\n".join(f"- {problem}" for problem in problems)] if problems else []
    return "\n\n".join(parts) + "\n"


def _plot(label: str, result: Result) -> str:
    """A bar for each row's share of the measured bandwidth. It is SVG, so it needs no library."""
    lines = [f"{label}: % of the measured bandwidth", result.machine, TOY_WARNING if result.toy else ""]
    bars = []
    for row in result.rows:
        if _PLOTTED in row:
            names = [row[key] for key in ("shape", "weights", "system") if key in row]
            top, width = 20 * len(lines), 4 * row[_PLOTTED]
            bars.append(f'<rect x="400" y="{top + 3}" width="{width:.0f}" height="16" fill="#0b6fb8"/>')
            lines.append(f"{', '.join(names)}, batch {row['batch']}: {row[_PLOTTED]:.0f}%")
    texts = [f'<text x="4" y="{20 * at + 16}">{escape(line)}</text>' for at, line in enumerate(lines)]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{20 * len(lines) + 8}" font-size="12">'
    return f"{head}{''.join(bars + texts)}</svg>\n"


def _last_lines(results: dict[str, Result]) -> list[str]:
    """The missed targets, which are no faults, and then the verdict."""
    lines = [
        f"Missed target in {label}: {row['target']}"
        for label, result in results.items()
        for row in result.rows
        if row.get("met") is False
    ]
    groups: dict[str, list[str]] = {FAILED: [], INCOMPLETE: [], PASSED: []}
    for label, result in results.items():
        why = next(iter(result.faults() + result.gaps()), "")
        groups[result.verdict()].append(f"{label} ({_cell(why)[:80]})" if why else label)
    passed = groups.pop(PASSED)
    problems = [f"{verdict}: {', '.join(labels)}." for verdict, labels in groups.items() if labels]
    return [*lines, f"Not a pass. {' '.join(problems)}" if problems else f"Passed: {', '.join(passed)}."]


def _replace(path: Path, content: bytes) -> None:
    """Write a file atomically, so that a kill leaves the old content or the new."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_bytes(content)
    draft.replace(path)


def _trimmed(path: Path) -> bytes:
    with path.open("rb") as file:
        if not path.name.endswith(("stdout.txt", "stderr.txt")) or path.stat().st_size <= LOG_BYTES:
            return file.read()
        head = file.read(LOG_BYTES // 2)
        file.seek(-(LOG_BYTES // 2), io.SEEK_END)
        return head + b"\n[The middle of this log is left out of the archive.]\n" + file.read(LOG_BYTES // 2)


class Report:
    """The stages of one command, beside those that earlier commands left in the folder. Each starts as not run."""

    def __init__(self, folder: Path, stages: Sequence[Records], machine: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._machine = machine
        self._labels = [records.label for records in stages]
        self._results = self._earlier()
        for records in stages:
            records.clear()
            self._results[records.label] = Result(machine, records.toy, NOT_RUN, 0, [], [])
        self._write()

    def _earlier(self) -> dict[str, Result]:
        try:
            stored = json.loads((self._folder / "report.json").read_bytes())
            return {label: Result(**entry["result"]) for label, entry in stored.items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return {}

    def record(self, records: Records, stopped: str, seconds: float) -> None:
        result = Result(self._machine, records.toy, stopped, round(seconds), records.read("plan.jsonl"), records.read())
        self._results[records.label] = result
        if any(_PLOTTED in row for row in result.rows):
            _replace(records.path("svg"), _plot(records.label, result).encode())
        self._write()

    def news(self, records: Records) -> str:
        """The stage's section. After trouble, also the end of its logs, for whoever sees only the terminal."""
        result = self._results[records.label]
        parts = [_section(records.label, result)]
        if result.verdict() != PASSED:
            for path in map(records.path, ("tracebacks.txt", "stderr.txt")):
                if path.exists() and (end := _trimmed(path)[-2000:].decode(errors="replace").strip()):
                    parts.append(f"The end of {path}:\n{end}\n")
        return "\n".join(parts)

    def summary(self) -> str:
        own = {label: self._results[label] for label in self._labels}
        return "\n".join([f"Archive: {self._folder / ARCHIVE}", *_last_lines(own)])

    def exit_status(self) -> int:
        verdicts = {self._results[label].verdict() for label in self._labels}
        return 1 if FAILED in verdicts else 3 if INCOMPLETE in verdicts else 0

    def _write(self) -> None:
        results = self._results
        stored = {label: {"verdict": result.verdict(), "result": asdict(result)} for label, result in results.items()}
        _replace(self._folder / "report.json", json.dumps(stored, indent=1).encode())
        head = "\n\n".join(["# The GPU report", *_last_lines(results)]) + "\n"
        sections = [_section(label, result) for label, result in results.items()]
        _replace(self._folder / "report.md", "\n".join([head, *sections]).encode(errors="replace"))
        _replace(self._folder / ARCHIVE, self._archive())

    def _archive(self) -> bytes:
        """Pack the report's own files, and nothing else that the folder holds."""
        names = ["report.md", "report.json", *(f"{label}.{kind}" for label in self._results for kind in KINDS)]
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as archive:
            for path in filter(Path.exists, map(self._folder.joinpath, names)):
                content, entry = _trimmed(path), archive.gettarinfo(path, f"report/{path.name}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        return packed.getvalue()
