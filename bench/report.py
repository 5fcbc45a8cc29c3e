"""Gathers the rows of the GPU report's stages into JSON, Markdown and a plot."""

import importlib.util
import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

import torch

from fastdecode.measure import present


def has_gpu() -> bool:
    return torch.cuda.is_available()


def rows_file(folder: Path, stage: str) -> Path:
    return folder / f"{stage}.jsonl"


def read_rows(folder: Path, stage: str) -> list[present.Row]:
    """A line that was cut off halfway is left out."""
    path = rows_file(folder, stage)
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _plot(rows: Sequence[present.Row], folder: Path, title: str) -> None:
    labels = [f"{row['shape']}, batch {row['batch']}" for row in rows]
    if importlib.util.find_spec("matplotlib"):
        present.plot(rows, labels, folder / "report.png", title, "% of bandwidth")
        return
    bars = [
        f'<rect x="340" y="{20 * at + 30}" width="{4 * row["% of bandwidth"]:.0f}" height="16" fill="#0b6fb8"/>'
        f'<text x="4" y="{20 * at + 43}">{label}, {row["system"]}: {row["% of bandwidth"]:.0f}%</text>'
        for at, (label, row) in enumerate(zip(labels, rows, strict=True))
    ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{20 * len(rows) + 40}" font-size="12">'
    (folder / "report.svg").write_text(f'{head}<text x="4" y="16">{escape(title)}</text>{"".join(bars)}</svg>\n')


def _section(name: str, outcome: str, seconds: int, rows: Sequence[present.Row]) -> str:
    return f"## {name}: {outcome}, {seconds} s\n\n{present.table(rows) if rows else ''}\n"


def finish(folder: Path, stage: str, outcome: str, seconds: float, order: Sequence[str]) -> bool:
    """Add a stage to the report, beside those of earlier runs. Returns whether it is free of faults."""
    path, rows = folder / "report.json", read_rows(folder, stage)
    stages = json.loads(path.read_text()) if path.exists() else {}
    stages[stage] = {"outcome": outcome, "seconds": round(seconds), "rows": rows}
    path.write_text(json.dumps(stages, indent=1) + "\n")
    machine = (folder / "machine.txt").read_text() if (folder / "machine.txt").exists() else ""
    sections = {name: _section(name, **stages[name]) for name in order if name in stages}
    (folder / "report.md").write_text("\n".join([f"# {machine}\n", *sections.values()]))
    print(sections[stage], flush=True)
    if stage == "decode" and (measured := [row for row in rows if "% of bandwidth" in row]):
        _plot(measured, folder, machine)
    return not outcome.startswith("failed") and not any(row.get("faults") for row in rows)
