"""Times llama.cpp on a built-in shape with random weights. The benchmarks run it in a process of its own.

It reads lines of "batch prompt new", and answers each with the prefill and decode rates. A line of JSON with `slots`
and `requests` is a workload for continuous batching, and gets the rate of new tokens. Each rate is the better of flash
attention on and off. Only the forward passes are timed, with no sampling, which favours llama.cpp.
"""

import json
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)  # llama.cpp keeps only a pointer, so this must stay alive


def start() -> None:
    llama_cpp.llama_log_set(_QUIET, None)
    llama_cpp.llama_backend_init()


def new_context(model: Any, threads: int, **fields: int) -> Any:
    """`fields` are those of llama.cpp's `llama_context_params` that differ from its defaults."""
    settings = llama_cpp.llama_context_default_params()
    for name, value in {"n_threads": threads, "n_threads_batch": threads, **fields}.items():
        setattr(settings, name, value)
    return llama_cpp.llama_init_from_model(model, settings)


def run_pass(context: Any, batch: Any) -> float:
    """Returns the seconds that llama.cpp took, without those of filling the batch from Python."""
    began = time.perf_counter()
    if llama_cpp.llama_decode(context, batch):
        raise RuntimeError("llama_decode failed")
    llama_cpp.llama_synchronize(context)
    return time.perf_counter() - began


def save(out: Any) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def describe(out: Any, shape: dict[str, Any], layers: str) -> None:
    """Add a model's sizes to a GGUF writer. `layers` has a letter for each layer, as in `write_gguf`."""
    out.add_tokenizer_model("none")
    out.add_vocab_size(shape["vocab_size"])
    out.add_context_length(shape["max_position_embeddings"])
    out.add_embedding_length(shape["hidden_size"])
    out.add_block_count(len(layers))
    out.add_head_count(shape["num_attention_heads"])
    out.add_head_count_kv([shape["num_key_value_heads"] if kind in "L*" else 0 for kind in layers])
    out.add_feed_forward_length([shape["intermediate_size"] if kind in "L-" else 0 for kind in layers])
    out.add_key_length(shape["head_dim"])
    out.add_value_length(shape["head_dim"])
    out.add_layer_norm_rms_eps(1e-5)
    out.add_layer_norm_eps(1e-5)
    if "M" in layers:
        out.add_ssm_conv_kernel(shape["conv_kernel"])
        out.add_ssm_inner_size(shape["mamba_num_heads"] * shape["mamba_head_dim"])
        out.add_ssm_state_size(shape["ssm_state_size"])
        out.add_ssm_time_step_rank(shape["mamba_num_heads"])
        out.add_ssm_group_count(shape["n_groups"])


def write_gguf(shape: dict[str, Any], weights: str, path: Path) -> None:
    """A layer is "L" (Llama's), or one of NemotronH's "M", "*" and "-"."""
    out, random = gguf.GGUFWriter(path, shape["model_type"]), np.random.default_rng(0)
    layers = shape.get("hybrid_override_pattern") or "L" * shape["num_hidden_layers"]
    describe(out, shape, layers)

    def matrix(name: str, rows: int, columns: int) -> None:
        values = random.standard_normal((64, columns), dtype=np.float32) * 0.02
        kind = gguf.GGMLQuantizationType[weights]
        stored = gguf.quantize(values, kind)
        out.add_tensor(f"{name}.weight", stored[np.arange(rows) % len(stored)], raw_dtype=kind)

    def constant(name: str, *sizes: int, value: float = 1.0) -> None:
        out.add_tensor(name, np.full(sizes, value, dtype=np.float32))

    width, inner = shape["hidden_size"], shape["intermediate_size"]
    queries, keys = (shape[name] * shape["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    matrix("token_embd", shape["vocab_size"], width)
    constant("output_norm.weight", width)
    if not shape.get("tie_word_embeddings"):
        matrix("output", shape["vocab_size"], width)
    for index, kind in enumerate(layers):
        block = f"blk.{index}"
        constant(f"{block}.attn_norm.weight", width)
        if kind in "L*":
            for name, rows in (("q", queries), ("k", keys), ("v", keys)):
                matrix(f"{block}.attn_{name}", rows, width)
            matrix(f"{block}.attn_output", width, queries)
        if kind == "L":
            constant(f"{block}.ffn_norm.weight", width)
            matrix(f"{block}.ffn_gate", inner, width)
        if kind in "L-":
            matrix(f"{block}.ffn_up", inner, width)
            matrix(f"{block}.ffn_down", width, inner)
        if kind == "M":
            heads, groups = shape["mamba_num_heads"], shape["n_groups"]
            mixed = heads * shape["mamba_head_dim"]
            channels = mixed + 2 * groups * shape["ssm_state_size"]
            matrix(f"{block}.ssm_in", mixed + channels + heads, width)
            matrix(f"{block}.ssm_out", width, mixed)
            constant(f"{block}.ssm_conv1d.weight", channels, shape["conv_kernel"], value=0.3)
            constant(f"{block}.ssm_conv1d.bias", channels, value=0.1)
            constant(f"{block}.ssm_dt.bias", heads, value=-3.0)
            constant(f"{block}.ssm_a", heads, 1, value=-2.0)
            constant(f"{block}.ssm_d", heads, 1)
            constant(f"{block}.ssm_norm.weight", groups, mixed // groups)
    save(out)


def measure(model: Any, threads: int, flash: int, rows: int, prompt: int, new: int) -> tuple[float, float]:
    room = (prompt + new + 256) * rows
    context = new_context(model, threads, n_ctx=room, n_batch=prompt * rows, n_seq_max=rows, flash_attn_type=flash)
    batch = llama_cpp.llama_batch_init(prompt * rows, 0, 1)

    def feed(first: int, count: int) -> float:
        batch.n_tokens = count * rows
        for slot in range(batch.n_tokens):
            row, offset = divmod(slot, count)
            batch.token[slot], batch.pos[slot] = 5 + 7919 * (first + slot) % 30000, first + offset
            batch.n_seq_id[slot], batch.seq_id[slot][0], batch.logits[slot] = 1, row, offset == count - 1
        return run_pass(context, batch)

    feed(0, min(prompt, 32))  # the first use of a context touches its buffers
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    prefill = feed(0, prompt)
    decode = sum(feed(prompt + step, 1) for step in range(new))
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return rows * prompt / prefill, rows * new / decode


def measure_batching(model: Any, threads: int, flash: int, slots: int, requests: list[Any]) -> tuple[float]:
    """requests: (prompt, new tokens) pairs. A request takes a slot once one is free, and each pass feeds all slots."""
    most = 128 * slots  # tokens in a pass
    context = new_context(model, threads, n_ctx=512 * slots, n_batch=most, n_seq_max=slots, flash_attn_type=flash)
    batch = llama_cpp.llama_batch_init(most, 0, 1)
    waiting, seconds = deque(requests), 0.0
    unfed: list[list[int]] = [[] for _ in range(slots)]
    fed, budgets = [0] * slots, [0] * slots
    while waiting or any(budgets):
        for slot in (slot for slot in range(slots) if waiting and not budgets[slot]):
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), slot, -1, -1)
            unfed[slot], budgets[slot] = waiting.popleft()
            fed[slot] = 0
        live = [slot for slot in range(slots) if budgets[slot]]
        entries = [(slot, offset) for slot in live for offset in range(len(unfed[slot]))]
        batch.n_tokens = len(entries)
        for index, (slot, offset) in enumerate(entries):
            batch.token[index], batch.pos[index] = unfed[slot][offset], fed[slot] + offset
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, slot
            batch.logits[index] = offset + 1 == len(unfed[slot])
        seconds += run_pass(context, batch)
        for slot in live:
            token = 5 + fed[slot]  # stands in for a sampled one
            fed[slot] += len(unfed[slot])
            budgets[slot] -= 1
            unfed[slot] = [token]
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return (sum(new for _, new in requests) / seconds,)


def main(shape: dict[str, Any], threads: int, weights: str) -> None:
    start()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(shape, weights, path)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise SystemExit("llama.cpp could not load this shape")
        print("ready", flush=True)
        for line in sys.stdin:
            if line.startswith("{"):
                rates = [measure_batching(model, threads, flash, **json.loads(line)) for flash in (0, 1)]
            else:
                rates = [measure(model, threads, flash, *map(int, line.split())) for flash in (0, 1)]
            print(json.dumps([max(each) for each in zip(*rates, strict=True)]), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
