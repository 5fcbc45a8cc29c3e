"""The GPU report, from a bare checkout, offline, with random weights in published shapes.

python bench/gpu.py --out results               # on a GPU
python bench/gpu.py --rehearse --out results    # without one: every stage at toy size, and the static checks

Each stage runs in a process of its own and saves each row as it comes, so one that fails or is cut off loses nothing.
"""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from bench import report  # noqa: E402

# Each stage's function, and its share of the time that is left when it begins.
STAGES = {
    "correctness": ("stages.correctness", 5),
    "bandwidth": ("stages.speed:bandwidth", 1),
    "decode": ("stages.speed:decode", 16),
    "first-token": ("stages.speed:first_token", 2),
    "cold-start": ("stages.cold_start", 4),
    "kernels": ("stages.speed:kernels", 2),
    "paper": ("stages.paper", 7),
    "quantized": ("stages.speed:quantized", 2),
    "drafts": ("stages.speed:drafts", 2),
}
CHECKS = {
    name: (f"rehearsal.checks:{name}", 1) for name in ("launches", "replay", "inductor", "tracing", "compilation")
}
REHEARSAL_SECONDS = 2 * 3600  # for one stage


def run_here(name: str, options: argparse.Namespace) -> None:
    from bench.stages.setting import Setting

    if os.environ.get("TRITON_INTERPRET") == "1":
        importlib.import_module("bench.rehearsal.interpreter").repair()
    module, _, function = (STAGES | CHECKS)[name][0].partition(":")
    setting = Setting.begin(options.out, options.rehearse, options.shapes, options.exhaustive)
    with report.rows_file(options.out, name).open("a") as file:
        for row in getattr(importlib.import_module(f"bench.{module}"), function or "run")(setting):
            print(json.dumps(row), file=file, flush=True)


def run_apart(name: str, options: argparse.Namespace, seconds: float) -> str:
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    environment |= {"TRITON_INTERPRET": "1"} if options.rehearse and name in STAGES else {}
    report.rows_file(options.out, name).write_text("")
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", name]
    with subprocess.Popen(command, env=environment, start_new_session=True) as worker:
        try:
            return f"failed with exit status {worker.returncode}" if worker.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            return "cut off"
        finally:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--stages", nargs="+", choices=STAGES | CHECKS, help="default: all")
    parser.add_argument("--minutes", type=float, default=8.7, help="on a GPU, what is unfinished by then is cut off")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--shapes", nargs="+", help="of the static checks; default: every published one")
    parser.add_argument("--exhaustive", action="store_true", help="compile batches and prompts for every target too")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> int:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.worker:
        run_here(options.worker, options)
        return 0
    deadline = time.monotonic() + 60 * options.minutes
    if not options.rehearse and not report.has_gpu():
        sys.exit("torch finds no GPU. Use --rehearse to check the GPU path without one.")
    known = STAGES | CHECKS
    names = options.stages or list(known if options.rehearse else STAGES)
    sound = True
    for index, name in enumerate(names):
        began, share = time.monotonic(), known[name][1] / sum(known[later][1] for later in names[index:])
        outcome = run_apart(
            name, options, REHEARSAL_SECONDS if options.rehearse else max(1, share * (deadline - began))
        )
        if options.rehearse and outcome == "cut off":
            outcome = "failed to finish"
        sound &= report.finish(options.out, name, outcome, time.monotonic() - began, list(known))
    print(f"{'Passed' if sound else 'FAILED'}: see {options.out / 'report.md'}")
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
