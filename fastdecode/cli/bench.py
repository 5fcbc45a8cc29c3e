"""Measure a model's speed and memory on this machine, compared with stock transformers."""

import argparse
import importlib.util
import itertools
import json
from pathlib import Path

from tqdm import tqdm

from fastdecode.cli import loading
from fastdecode.measure import present
from fastdecode.measure.bandwidth import read_bandwidth
from fastdecode.measure.compare import FASTDECODE, STOCK, Case, measure, time_per_op


def _sweep(text: str) -> list[int]:
    return [loading.positive(part.strip()) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser, shapes=True)
    for flag, default, what in (("--batch", 1, "batch sizes"), ("--context", 128, "prompt lengths")):
        described = f"{what} to sweep; default: {default}"
        parser.add_argument(flag, type=_sweep, nargs="+", metavar="N", default=[[default]], help=described)
    parser.add_argument("--max-new-tokens", type=loading.positive, default=48)
    parser.add_argument("--runs", type=loading.positive, default=3, help="the best is reported; default: 3")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock transformers")
    parser.add_argument("--ops", action="store_true", help="also show the time per op")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")


def _check_outputs(options: argparse.Namespace) -> None:
    """Check the output options first, so that a bad one fails before minutes of measuring."""
    for path in (options.json, options.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise OSError(f"can't write {path}: it is a folder, or its folder doesn't exist")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, got {options.plot}")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    if options.max_new_tokens < 2:
        raise ValueError("--max-new-tokens must be at least 2, to time a decode step")


def run(options: argparse.Namespace) -> int:
    _check_outputs(options)
    model = loading.load_model(options)
    sizes = itertools.product(itertools.chain(*options.batch), itertools.chain(*options.context))
    cases = [Case(batch, context, options.max_new_tokens) for batch, context in sizes]
    work = list(itertools.product([FASTDECODE] if options.no_stock else [FASTDECODE, STOCK], cases))
    rows = []
    with tqdm(total=len(work), desc="bandwidth", leave=False) as progress:
        bandwidth = read_bandwidth(model.device)
        for system, case in work:
            progress.set_description(f"{system}, batch {case.batch}, {case.prompt} tokens")
            rows.append(measure(model, system, case, bandwidth, options.runs, options.backend))
            progress.update()
    rows.sort(key=lambda row: (row["batch"], row["prompt"]))
    ops = {case: time_per_op(model, case, options.backend) for case in cases if options.ops}

    title = f"{options.model} in {str(model.dtype).removeprefix('torch.')}"
    title += f", quantised to {options.quantize}" if options.quantize else ""
    machine = present.machine(model.device)
    print(f"{title}\n{machine}; reads {bandwidth / 1e9:,.1f} GB/s\n\n{present.table(rows)}")
    for case, times in ops.items():
        print(f"\nA step at batch {case.batch}, after {case.prompt} tokens:\n\n{present.table(times)}")
    if options.json:
        per_op = [{"batch": case.batch, "prompt": case.prompt, **row} for case, times in ops.items() for row in times]
        results = {"model": title, "machine": machine, "bandwidth GB/s": bandwidth / 1e9, "rows": rows, "ops": per_op}
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    if options.plot:
        labels = [f"batch {row['batch']}, {row['prompt']:,} tokens" for row in rows]
        present.plot(rows, labels, options.plot, f"{title}\n{machine}")
    return 0
