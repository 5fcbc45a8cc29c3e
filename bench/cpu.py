"""fastdecode on this CPU, beside stock transformers and llama.cpp.

The systems take turns. A rate is the median of the rounds. A lead is the median of the ratios within each round,
followed by the lowest and the highest of them.

pip install ".[llama-cpp]"    # optional; it compiles llama.cpp for this CPU
python bench/cpu.py --out results
"""

import copy
import importlib.util
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import common
import torch
from common import CPU
from tqdm import tqdm

import fastdecode
from fastdecode.measure import present
from fastdecode.measure.bandwidth import read_bandwidth, step_bytes
from fastdecode.measure.compare import Case
from fastdecode.measure.shapes import SHAPES
from fastdecode.measure.timing import Timing, alternate, random_prompt, time_generate
from fastdecode.native import library

SHORT = Case(1, 128, 48)
CASES = {"short": SHORT, "batch": Case(8, 32, 48), "long": Case(1, 4096, 48)}
STOCK_TOKENS = 12  # it is slow, and its rate is as steady over few
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
NICKNAMES = {"llama-1b": "Llama-3.2-1B"}
WEIGHTS = {"bf16": "BF16", "fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}  # ours, and llama.cpp's beside it
OURS, PEER = "fastdecode", "llama.cpp"

System = Callable[[Case], Timing]


def settings_of(shape: str) -> dict[str, Any]:
    return SHAPES[NICKNAMES.get(shape, shape)]


def through_generate(model: Any, case: Case, **settings: Any) -> Timing:
    new = case.new if fastdecode.explain(model).backend else STOCK_TOKENS
    return time_generate(model, random_prompt(model, case.batch, case.prompt), new, **settings)


@contextmanager
def llama_cpp(shape: str, weights: str) -> Iterator[dict[str, System]]:
    if importlib.util.find_spec("llama_cpp") is None:
        print('llama.cpp is left out: pip install ".[llama-cpp]"', file=sys.stderr)
        yield {}
        return
    with common.llama_cpp(settings_of(shape), WEIGHTS[weights]) as peer:

        def ask(case: Case) -> Timing:
            prefill, decode = peer(f"{case.batch} {case.prompt} {case.new}")
            return Timing(case.batch * case.prompt / prefill, prefill, decode)

        yield {PEER: ask}


def variants(model: Any) -> dict[str, tuple[Any, dict[str, Any]]]:
    """The other systems of the short case: a model, and settings for `generate`."""
    wide = copy.deepcopy(model).float()
    return {
        "stock bf16": (fastdecode.unpatch(copy.deepcopy(model)), {}),
        "stock fp32": (fastdecode.unpatch(copy.deepcopy(wide)), {}),
        f"{OURS} sampling": (model, SAMPLING),
        f"{OURS} fp32": (wide, {}),
    }


def bits_per_weight(model: Any) -> float:
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    return 8 * sum(weight.nbytes for weight in matrices) / sum(weight.numel() for weight in matrices)


def run_case(
    models: dict[str, tuple[Any, dict[str, Any]]], peers: dict[str, System], case: Case, rounds: int
) -> Iterator[present.Row]:
    """A row for each system. The bandwidth is measured in each round too, since it drifts on a shared machine."""
    systems = {name: partial(through_generate, each, **settings) for name, (each, settings) in models.items()} | peers
    for name in models:  # a first call is slow
        systems[name](replace(case, prompt=min(case.prompt, SHORT.prompt)))
    sides = {name: partial(system, case) for name, system in systems.items()}
    timings = alternate({"bandwidth": partial(read_bandwidth, CPU), **sides}, rounds)
    bandwidths = timings.pop("bandwidth")
    decode = {name: [each.decode_rate for each in found] for name, found in timings.items()}
    prefill = {name: [each.prefill_rate for each in found] for name, found in timings.items()}
    for name in systems:
        model = models.get(name, models[OURS])[0]
        read = step_bytes(model, case.batch, case.prompt + case.new // 2) / case.batch
        shares = [100 * rate * read / bandwidth for rate, bandwidth in zip(decode[name], bandwidths, strict=True)]
        known = name != PEER or bits_per_weight(model) == 16  # llama.cpp's quantised weights have another size
        yield {
            "bits": bits_per_weight(model) if name == OURS else None,
            "batch": case.batch,
            "prompt": case.prompt,
            "system": name,
            "decode tokens/s": statistics.median(decode[name]),
            "GB/s of memory": statistics.median(bandwidths) / 1e9,
            "% of bandwidth": statistics.median(shares) if known else None,
            "prefill tokens/s": statistics.median(prefill[name]),
            **({} if name == OURS else common.ratios(decode[OURS], decode[name], "our decode lead")),
            **({} if name == OURS else common.ratios(prefill[OURS], prefill[name], "our prefill lead")),
        }


def run_shape(shape: str, weights: str, cases: list[Case], rounds: int, brief: bool) -> Iterator[present.Row]:
    dtype = torch.float16 if weights == "fp16" else torch.bfloat16
    model = common.patched(settings_of(shape), dtype)
    if weights.startswith("int"):
        fastdecode.quantize(model, weights)
    if weights != "bf16":
        cases, brief = [SHORT], True
    with llama_cpp(shape, weights) as peers:
        for case in cases:
            models = {OURS: (model, {})} | (variants(model) if case == SHORT and not brief else {})
            yield from ({"shape": shape, "weights": weights} | row for row in run_case(models, peers, case, rounds))


def write(rows: list[present.Row], folder: Path) -> str:
    machine = f"{present.machine(CPU)}; the {library.variant()} build"
    report = f"{machine}\n\n{present.table(rows)}\n"
    (folder / "cpu.md").write_text(report)
    (folder / "cpu.json").write_text(json.dumps({"machine": machine, "rows": rows}, indent=2) + "\n")
    drawn = [row for row in rows if row["prompt"] == SHORT.prompt and not row["system"].startswith(f"{OURS} ")]
    drawn = [row for row in drawn if row["weights"] == "bf16"]
    if drawn and importlib.util.find_spec("matplotlib"):
        drawn.sort(key=lambda row: row["system"])
        title = f"Decode at batch 1, bf16 unless named otherwise\n{present.machine(CPU)}"
        present.plot(drawn, [row["shape"] for row in drawn], folder / "cpu.png", title)
    return report


def main() -> None:
    parser = common.parser(__doc__, rounds=5, weights=WEIGHTS)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, *NICKNAMES], default=["hybrid-250m", "llama-1b"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["short"])
    parser.add_argument("--brief", action="store_true", help="only greedy fastdecode, and llama.cpp")
    options = parser.parse_args()
    if options.out.is_file():
        parser.error(f"--out must be a folder, and {options.out} is a file")
    options.out.mkdir(parents=True, exist_ok=True)
    rows: list[present.Row] = []
    cases = [CASES[name] for name in options.cases]
    for weights, shape in tqdm(list(itertools.product(options.weights, options.shapes)), leave=False):
        rows += run_shape(shape, weights, cases, options.rounds, options.brief)
        report = write(rows, options.out)
    print(report)


if __name__ == "__main__":
    main()
