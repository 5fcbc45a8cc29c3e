"""Rows of results as a Markdown table or a bar chart."""

import importlib.util
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

Row = dict[str, Any]
_DRAWN = "decode tokens/s"


def machine(device: torch.device) -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    where = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{name}, {torch.get_num_threads()} threads"
    )
    return f"{where}; torch {torch.__version__}, transformers {transformers.__version__}"


def check_outputs(results: Path | None, picture: Path | None) -> None:
    """Check where the JSON and the plot go, so that a bad path fails before minutes of measuring."""
    for path in (results, picture):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise OSError(f"can't write {path}: it is a folder, or its folder doesn't exist")
    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, got {picture}")
    if picture and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 or value.is_integer() else f"{value:.3g}"
    return "" if value is None else " ".join(str(value).split())


def table(rows: Sequence[Row]) -> str:
    headers = list(dict.fromkeys(key for row in rows for key in row))
    cells = [headers, *([_cell(row.get(key)) for key in headers] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(isinstance(row.get(key), int | float) for row in rows) for key in headers]

    def line(texts: Sequence[str]) -> str:
        columns = zip(texts, widths, numeric, strict=True)
        padded = (text.rjust(width) if right else text.ljust(width) for text, width, right in columns)
        return f"| {' | '.join(padded)} |"

    rule = ["-" * (width - 1) + (":" if right else "-") for width, right in zip(widths, numeric, strict=True)]
    return "\n".join(map(line, [headers, rule, *cells[1:]]))


def plot(rows: Sequence[Row], labels: Sequence[str], path: Path, title: str) -> None:
    """Draw the decode rates: a group of bars for each label, and a bar for each system. Each row has a label."""
    from matplotlib.figure import Figure

    groups, systems = list(dict.fromkeys(labels)), list(dict.fromkeys(row["system"] for row in rows))
    figure = Figure(figsize=(8, 1.3 + 0.24 * len(groups) * (len(systems) + 1)), layout="constrained")
    axes = figure.subplots()
    colours = ("#0b6fb8", "#e08a1e", "#9aa0a6", "#5f6368", "#3c8d5a")
    for index, system in enumerate(systems):
        own = [(label, row) for label, row in zip(labels, rows, strict=True) if row["system"] == system]
        places = [groups.index(label) * (len(systems) + 1) + index for label, _ in own]
        bars = axes.barh(
            places, [row[_DRAWN] for _, row in own], 0.9, label=system, color=colours[index % len(colours)]
        )
        axes.bar_label(bars, [_cell(float(row[_DRAWN])) for _, row in own], padding=3)
    axes.set_yticks([group * (len(systems) + 1) + (len(systems) - 1) / 2 for group in range(len(groups))], groups)
    axes.invert_yaxis()
    axes.set_xlabel(_DRAWN)
    axes.set_title(title, fontsize=10)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(systems), frameon=False)
    figure.savefig(path, dpi=120)
