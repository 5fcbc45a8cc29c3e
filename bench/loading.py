"""Peak memory of `fastdecode.load` on a CPU under Linux, as a ratio to the checkpoint's files. The target is 1.2.

Each checkpoint has random codes, and is loaded by a fresh process. Its memory is counted above that of the interpreter
after it has loaded a tiny checkpoint of the same kind, so that imports are left out.
"""

import functools
import json
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import common
import torch
import transformers
from common import CPU
from safetensors.torch import load_file

import fastdecode
from fastdecode.measure import memory, present
from fastdecode.measure.shapes import SHAPES, random_model

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.checkpoints import writers

TARGET = 1.2
KINDS = [
    "modelopt-fp8",
    "modelopt-fp8-block",
    "modelopt-nvfp4",
    "ct-mxfp4",
    "ct-w4",
    "ct-w8a8",
    "awq",
    "gptq-act-order",
]


def write(folder: Path, plain: Path, kind: str) -> None:
    """Quantises the projections of the checkpoint in `plain`. Those of one shape get the same codes."""
    settings, writer = writers.FORMATS[kind]
    parts_for = functools.cache(lambda shape: writer(shape)[0])
    stored = {}
    for file in plain.glob("*.safetensors"):
        for key, tensor in load_file(file).items():
            parts = parts_for(tuple(tensor.shape)) if key.endswith("_proj.weight") else None
            stored |= (
                {key.removesuffix("weight") + name: parts[name].clone() for name in parts} if parts else {key: tensor}
            )
    folder.mkdir()
    writers.save(folder, stored)
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def resident(kind: str) -> int:
    return int(re.findall(rf"{kind}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def measure(folder: Path, tiny: Path) -> present.Row:
    transformers.logging.disable_progress_bar()
    done = threading.Event()
    fastdecode.load(tiny)
    memory.reset_peak(CPU)
    baseline, anonymous = resident("VmRSS"), [resident("RssAnon")]

    def sample() -> None:  # Linux keeps no peak of anonymous memory
        while not done.wait(0.001):
            anonymous.append(resident("RssAnon"))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    start = time.perf_counter()
    model = fastdecode.load(folder, strict=True)
    seconds = time.perf_counter() - start
    done.set()
    sampler.join()
    files = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return {
        "files, MB": files / 1e6,
        "seconds": seconds,
        "weights / files": common.weight_bytes(model) / files,
        "peak anonymous / files": (max(*anonymous, resident("RssAnon")) - anonymous[0]) / files,
        "peak resident / files": (memory.peak_bytes(CPU) - baseline) / files,
    }


def main() -> int:
    parser = common.parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="hybrid-250m")
    parser.add_argument("--formats", nargs="+", choices=writers.FORMATS, default=KINDS)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    rows = []
    with tempfile.TemporaryDirectory() as plain:
        random_model(options.shape, torch.bfloat16, "cpu").save_pretrained(plain)
        for kind in options.formats:
            with tempfile.TemporaryDirectory() as scratch:
                folder, tiny = Path(scratch, "model"), Path(scratch, "tiny")
                write(folder, Path(plain), kind)
                writers.write(tiny, "nemotron_h", kind)
                rows.append({"format": kind} | common.in_a_new_process(measure, folder, tiny))
    print(present.table(rows))
    return int(any(row["peak resident / files"] > TARGET for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
