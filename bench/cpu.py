"""fastdecode on this CPU, beside stock transformers and llama.cpp. The systems take turns, and each one's best counts.

pip install ".[llama-cpp]"    # optional; it compiles llama.cpp for this CPU
python bench/cpu.py --out results
"""

import argparse
import copy
import importlib.util
import itertools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import fastdecode
from fastdecode.measure import present
from fastdecode.measure.bandwidth import read_bandwidth, step_bytes
from fastdecode.measure.compare import Case
from fastdecode.measure.shapes import SHAPES, random_model
from fastdecode.measure.timing import Timing, random_prompt, time_once
from fastdecode.quantization.tensor import PackedTensor

CPU = torch.device("cpu")
SHORT = Case(1, 128, 48)
CASES = {"short": SHORT, "batch": Case(8, 32, 48), "long": Case(1, 4096, 48)}
STOCK_TOKENS = 12  # it is slow, and its rate is as steady over few
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
WEIGHTS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}  # ours, and llama.cpp's beside it
OURS, PEER = "fastdecode", "llama.cpp"

System = Callable[[Case], Timing]


def through_generate(model: Any, case: Case, **settings: Any) -> Timing:
    new = case.new if fastdecode.explain(model).backend else STOCK_TOKENS
    return time_once(model, random_prompt(model, case.batch, case.prompt), new, **settings)


@contextmanager
def llama_cpp(shape: str, weights: str) -> Iterator[dict[str, System]]:
    if importlib.util.find_spec("llama_cpp") is None:
        print('llama.cpp is left out: pip install ".[llama-cpp]"', file=sys.stderr)
        yield {}
        return
    script = Path(__file__).with_name("llama_cpp_peer.py")
    command = [sys.executable, str(script), json.dumps(SHAPES[shape]), str(torch.get_num_threads()), WEIGHTS[weights]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdin and peer.stdout
        if not peer.stdout.readline():
            raise SystemExit(f"llama.cpp could not run {shape}")

        def ask(case: Case) -> Timing:
            print(case.batch, case.prompt, case.new, file=peer.stdin, flush=True)
            prefill, decode = json.loads(peer.stdout.readline())
            return Timing(case.batch * case.prompt / prefill, prefill, decode)

        yield {PEER: ask}


def variants(model: Any) -> dict[str, tuple[Any, dict[str, Any]]]:
    """The other systems of the short case: a model, and settings for `generate`."""
    wide = copy.deepcopy(model).float()
    return {
        "stock bf16": (fastdecode.unpatch(copy.deepcopy(model)), {}),
        "stock fp32": (fastdecode.unpatch(copy.deepcopy(wide)), {}),
        f"{OURS} sampling": (model, SAMPLING),
        f"{OURS} fp16": (copy.deepcopy(model).half(), {}),
        f"{OURS} fp32": (wide, {}),
    }


def bits_per_weight(model: Any) -> float:
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    stored = sum(w.codes.nbytes + w.scales.nbytes if isinstance(w, PackedTensor) else w.nbytes for w in matrices)
    return 8 * stored / sum(weight.numel() for weight in matrices)


def run_shape(
    shape: str, weights: str, cases: list[Case], rounds: int, bandwidth: float, brief: bool
) -> Iterator[present.Row]:
    model = fastdecode.patch(random_model(shape, torch.bfloat16, CPU), strict=True)
    if weights != "bf16":
        fastdecode.quantize(model, weights)
        cases, brief = [SHORT], True
    with llama_cpp(shape, weights) as peers:
        for case in cases:
            models = {OURS: (model, {})} | (variants(model) if case == SHORT and not brief else {})
            systems = {name: partial(through_generate, each, **settings) for name, (each, settings) in models.items()}
            best: dict[str, Timing] = {}
            for _ in tqdm(range(rounds), desc=f"{shape}, batch {case.batch}, {case.prompt} tokens", leave=False):
                for name, system in (systems | peers).items():
                    timing = system(case)
                    best[name] = timing.best(best.get(name, timing))
            for name, timing in best.items():
                read = step_bytes(models.get(name, (model,))[0], case.batch, case.prompt + case.new // 2)
                share = timing.decode_rate / case.batch * read / bandwidth
                yield {
                    "shape": shape,
                    "weights": weights,
                    "bits": bits_per_weight(model) if name == OURS else None,
                    "batch": case.batch,
                    "prompt": case.prompt,
                    "system": name,
                    "decode tokens/s": timing.decode_rate,
                    "our decode lead": best[OURS].decode_rate / timing.decode_rate,
                    "% of bandwidth": None if name == PEER and weights != "bf16" else 100 * share,
                    "prefill tokens/s": timing.prefill_rate,
                    "our prefill lead": best[OURS].prefill_rate / timing.prefill_rate,
                }


def write(rows: list[present.Row], bandwidth: float, folder: Path) -> str:
    machine = f"{present.machine(CPU)}; reads {bandwidth / 1e9:.1f} GB/s"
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["smollm2-135m", "hybrid-250m"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="only fastdecode in bf16, and llama.cpp")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    bandwidth, rows = read_bandwidth(CPU), []
    cases = [CASES[name] for name in options.cases]
    for weights, shape in itertools.product(options.weights, options.shapes):
        rows += run_shape(shape, weights, cases, options.rounds, bandwidth, options.brief)
        report = write(rows, bandwidth, options.out)
    print(report)


if __name__ == "__main__":
    main()
