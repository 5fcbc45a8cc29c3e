"""The rows of the microbenchmarks as text, as JSON and as a plot."""

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastdecode.measure import present
from fastdecode.measure.compare import FASTDECODE
from fastdecode.measure.op_list import OPS, PEERS
from fastdecode.measure.op_sweep import SHARE, UNTIMED, WORK, Sweep, implausible
from fastdecode.measure.present import Row

_PALETTE = ("#0b6fb8", "#e08a1e", "#3c8d5a", "#c2403a", "#8656b5", "#1aa3a3", "#8c6239", "#8a9096")
_AUTHORS_PALETTE = ("#111111", "#e0409a", "#9aa017")
_COLOURS = dict(zip((FASTDECODE, *PEERS), _PALETTE, strict=True))
_STYLES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"), ("-", "x"), ("--", "v"), (":", "*"))
_TOO_LOW = (
    "The roofline is too low, even though it was measured twice, so don't trust the shares. The machine may be busy."
)


def _by_op(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["op"]].append(row)
    return groups


def _timed(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if UNTIMED not in row]


def _without(row: Row, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}


def _sizes(row: Row, names: Sequence[str]) -> str:
    return ", ".join(f"{name} {row[name]}" for name in names)


def title(sweep: Sweep, rows: Sequence[Row]) -> str:
    lines = [
        present.machine(sweep.device),
        f"{sweep.backend} backend, {str(sweep.dtype).removeprefix('torch.')}; roofline: {sweep.roofline}",
    ]
    if implausible(rows):
        lines.append(_TOO_LOW)
    return "\n".join(lines)


def _causes(op: str, rows: Sequence[Row]) -> list[str]:
    """One line for each system and cause, which names the sizes unless it holds at all of them."""
    places = defaultdict(list)
    for row in rows:
        if UNTIMED in row:
            places[row["system"], row[UNTIMED]].append(_sizes(row, list(OPS[op].sizes)))
    lines = []
    for (system, cause), sizes in places.items():
        everywhere = len(sizes) == sum(row["system"] == system for row in rows)
        where = "" if everywhere else f" at {'; '.join(sizes)}"
        lines.append(f"{system} was not timed{where}: {cause}")
    return lines


def text(rows: Sequence[Row]) -> str:
    """A table for each op, followed by what wasn't timed and why."""
    parts = []
    for op, own in _by_op(rows).items():
        timed = [_without(row, "op", WORK) for row in _timed(own)]
        parts += [f"{op}:", present.table(timed) if timed else "", "\n".join(_causes(op, own))]
    return "\n\n".join(filter(None, parts))


def write_json(rows: Sequence[Row], sweep: Sweep, path: Path) -> None:
    results = {
        "machine": present.machine(sweep.device),
        "backend": sweep.backend,
        "dtype": str(sweep.dtype).removeprefix("torch."),
        "bandwidth GB/s": sweep.roofline.bandwidth / 1e9,
        "peak GFLOP/s": sweep.roofline.bf16_peak / 1e9,
        "fp32 peak GFLOP/s": sweep.roofline.fp32_peak / 1e9,
        "roofline too low": implausible(rows),
        "rows": [_without(row, WORK) for row in rows],
    }
    path.write_text(json.dumps(results, indent=2) + "\n")


def _draw_op(op: str, rows: Sequence[Row], colours: dict[str, str], times: Any, shares: Any) -> None:
    """Draw an op's two panels, with one swept size on the x axis, systems as colours and other sizes as line styles."""
    from matplotlib.lines import Line2D

    values = {name: sorted({row[name] for row in rows}) for name in OPS[op].sizes}
    swept = [name for name in values if len(values[name]) > 1]
    along = next((name for name in swept if isinstance(values[name][0], int)), "batch")
    others = [name for name in swept if name != along]
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: row[along]):
        lines[row["system"], _sizes(row, others)].append(row)
    labels = dict.fromkeys(label for _, label in lines)
    styles: dict[str, dict[str, Any]] = {}
    for index, label in enumerate(labels):
        dashes, marker = _STYLES[index % len(_STYLES)]
        styles[label] = {"linestyle": dashes, "marker": marker, "markersize": 4, "linewidth": 1.2}
    fixed = _sizes(rows[0], [name for name in values if name != along and name not in others])
    for axes, value in ((times, "µs"), (shares, SHARE)):
        for (system, label), own in lines.items():
            axes.plot([row[along] for row in own], [row[value] for row in own], color=colours[system], **styles[label])
        axes.set_xscale("log", base=2)
        axes.set_xticks(values[along], [str(size) for size in values[along]])
        axes.set(xlabel=along, ylabel=value)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    times.set_yscale("log")
    times.set_title(f"{op} ({fixed})" if fixed else op, loc="left", fontweight="bold", fontsize=10)
    shares.axhline(100, color="black", linewidth=0.6)
    shares.set_ylim(bottom=0)
    systems = dict.fromkeys(system for system, _ in lines)
    handles = [Line2D([], [], color=colours[system], linewidth=3, label=system) for system in systems]
    handles += [Line2D([], [], color="black", label=label, **styles[label]) for label in labels if label]
    shares.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, handlelength=3)


def plot(rows: Sequence[Row], sweep: Sweep, path: Path) -> None:
    """Two panels for each op: its time, and its share of the roofline."""
    from matplotlib.figure import Figure

    groups = _by_op(_timed(rows))
    if not groups:
        raise ValueError(f"nothing was timed, so there is nothing to draw in {path}")
    colours = _COLOURS | dict(zip((kernel.name for kernel in sweep.kernels), itertools.cycle(_AUTHORS_PALETTE)))
    figure = Figure(figsize=(11, 0.6 + 2.8 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), 2, squeeze=False)
    for (op, own), (times, shares) in zip(groups.items(), panels, strict=True):
        _draw_op(op, own, colours, times, shares)
    figure.suptitle(title(sweep, rows), fontsize=10)
    figure.savefig(path, dpi=110)
