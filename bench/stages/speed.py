"""The stages that time plain `generate` calls and single kernels."""

import itertools
from collections.abc import Iterator
from functools import partial

import fastdecode
from bench.stages.points import POINTS
from bench.stages.records import Row
from bench.stages.setting import Setting
from fastdecode.measure.compare import FASTDECODE, STOCK, STOCK_COMPILED, Case, measure
from fastdecode.measure.op_list import PEERS, Point
from fastdecode.measure.op_sweep import MISSING, UNTIMED, Sweep
from fastdecode.measure.op_timing import Roofline, arithmetic_peaks, cold_seconds
from fastdecode.measure.timing import random_prompt, time_generate, wall_seconds

PROMPTS = {"Nemotron-H-8B": 128, "Mistral-7B-v0.1": 4200, "Llama-3.2-1B": 128}  # Mistral's is past its window
SMALL_AND_LARGE = ("Llama-3.2-1B", "Nemotron-H-8B")
# The headline first, and the slowest to compile last.
ROUNDS = (
    ((FASTDECODE, STOCK), (1,)),
    ((STOCK_COMPILED,), (1,)),
    ((FASTDECODE, STOCK), (8, 64)),
    ((STOCK_COMPILED,), (8, 64)),
)


def bandwidth(setting: Setting) -> Iterator[Row]:
    return setting.attempt_all([({"what": "reading"}, lambda: {"GB/s": setting.bandwidth() / 1e9})])


def _decode(setting: Setting, shape: str, system: str, batch: int) -> Row:
    case = Case(batch, setting.size(PROMPTS[shape], 12), setting.size(96 if system == FASTDECODE else 24, 2))
    return measure(setting.model(shape), system, case, setting.bandwidth(), setting.size(2, 1))


def decode(setting: Setting) -> Iterator[Row]:
    attempts = [
        ({"shape": shape, "system": system, "batch": batch}, partial(_decode, setting, shape, system, batch))
        for systems, batches in setting.size(ROUNDS, ROUNDS[:2])
        for shape, system, batch in itertools.product(PROMPTS, systems, batches)
    ]
    return setting.attempt_all(attempts)


def _first_token(setting: Setting, shape: str, system: str, tokens: int) -> Row:
    model = setting.model(shape)
    model = fastdecode.patch(model, strict=True) if system == FASTDECODE else fastdecode.unpatch(model)
    seconds = time_generate(model, random_prompt(model, 1, tokens), 1, setting.size(2, 1)).first_token_seconds
    return {"first token ms": 1e3 * seconds, "prefill tokens/s": tokens / seconds}


def first_token(setting: Setting) -> Iterator[Row]:
    attempts = [
        ({"shape": shape, "system": system, "prompt": tokens}, partial(_first_token, setting, shape, system, tokens))
        for shape, system, tokens in itertools.product(PROMPTS, (FASTDECODE, STOCK), setting.size((128, 4096), (4,)))
    ]
    return setting.attempt_all(attempts)


def _kernel(point: Point, sweep: Sweep) -> Row:
    ours, *peers = sweep.rows(point)
    if UNTIMED in ours:
        return {"note" if "MemoryError" in ours[UNTIMED] else "faults": ours[UNTIMED]}
    row = {column: ours[column] for column in ("µs", "GB/s", "% of roofline")}
    row |= {f"{peer['system']} µs": peer["µs"] for peer in peers if UNTIMED not in peer}
    failed = [f"{peer['system']}: {peer[UNTIMED]}" for peer in peers if peer.get(UNTIMED, MISSING) != MISSING]
    return row | ({"failed peers": "; ".join(failed)} if failed else {})


def kernels(setting: Setting) -> Iterator[Row]:
    sweep = Sweep(
        device=setting.device,
        backend="triton",
        roofline=Roofline(setting.bandwidth(), *arithmetic_peaks(setting.device)),
        peers=[peer for peer in PEERS if peer != "flex"],  # which would spend the stage's time on compiling
        shrink=setting.size(1, 64),
        timer=setting.size(cold_seconds, wall_seconds),
    )
    points = setting.size(POINTS, [Point("linear", {}), Point("state-update", {})])  # `correctness` runs every toy
    return setting.attempt_all([({"op": str(point)}, partial(_kernel, point, sweep)) for point in points])


def _quantized(setting: Setting, shape: str, dtype: str) -> Row:
    model = fastdecode.quantize(setting.model(shape, fresh=True), dtype)
    case = Case(1, setting.size(128, 4), setting.size(96, 2))
    return measure(model, FASTDECODE, case, setting.bandwidth(), setting.size(2, 1))


def quantized(setting: Setting) -> Iterator[Row]:
    attempts = [
        ({"shape": shape, "weights": dtype}, partial(_quantized, setting, shape, dtype))
        for shape, dtype in itertools.product(SMALL_AND_LARGE, ("int4", "int8"))
    ]
    return setting.attempt_all(attempts)


def _drafted(setting: Setting, shape: str) -> Row:
    """Time drafts, several samples and snapshots. Random weights make acceptance arbitrary, so it is shown too."""
    model = fastdecode.patch(setting.model(shape), strict=True)
    prompt, new = random_prompt(model, 1, setting.size(128, 12)), setting.size(256, 12)
    row = {"plain tokens/s": time_generate(model, prompt, new, 2).decode_rate}
    row["lookup tokens/s"] = time_generate(model, prompt, new, 2, prompt_lookup_num_tokens=7).decode_rate
    row["acceptance"] = fastdecode.explain(model).acceptance
    long = random_prompt(model, 1, setting.size(4096, 20))
    for name, samples in (("first token ms", 1), ("of 8 samples", 8)):
        row[name] = (
            1e3 * time_generate(model, long, 1, 2, do_sample=True, num_return_sequences=samples).first_token_seconds
        )
    fastdecode.patch(model, strict=True, prefix_cache_bytes=1 << 30)
    return row | {"from a snapshot": 1e3 * time_generate(model, long, 1, 2).first_token_seconds}


def drafts(setting: Setting) -> Iterator[Row]:
    return setting.attempt_all([({"shape": shape}, partial(_drafted, setting, shape)) for shape in SMALL_AND_LARGE])
