"""The logits that llama.cpp gives for a Llama model, after its own quantiser has packed it. For perplexity.py."""

import ctypes
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from llama_cpp_peer import describe, new_context, run_pass, save, start

# For each name: the file type, and whether the embedding and the head get it too. By default they get more bits.
KINDS = {
    "llama.cpp fp32": (llama_cpp.LLAMA_FTYPE_ALL_F32, True),
    "llama.cpp q8_0": (llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, False),
    "llama.cpp q4_0": (llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, False),
    "llama.cpp q4_0, pure": (llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True),
}


def _write(model: Any, path: Path) -> None:
    config, out = model.config, gguf.GGUFWriter(path, "llama")
    describe(out, config.to_dict(), "L" * config.num_hidden_layers)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, values in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE turns adjacent channels, and not halves
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        out.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.detach().numpy())
    save(out)


def _logits(model: Any, text: list[int], vocabulary: int) -> torch.Tensor:
    context = new_context(model, torch.get_num_threads(), n_ctx=len(text) + 256, n_batch=len(text) + 256)
    batch = llama_cpp.llama_batch_init(len(text), 0, 1)
    batch.n_tokens = len(text)
    for position, token in enumerate(text):
        batch.token[position], batch.pos[position], batch.logits[position] = token, position, True
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    run_pass(context, batch)
    logits = torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(text), vocabulary)))
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    return logits


def quantised_logits(model: Any, ids: torch.Tensor) -> Iterator[tuple[str, float, torch.Tensor]]:
    """For each of KINDS: its name, its bits a weight, and the logits of `ids` (texts, tokens). `model` is in fp32."""
    start()
    with tempfile.TemporaryDirectory() as folder:
        whole, packed = Path(folder, "whole.gguf"), Path(folder, "packed.gguf")
        _write(model, whole)
        for name, (kind, pure) in KINDS.items():
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype, settings.pure = kind, pure
            if llama_cpp.llama_model_quantize(bytes(whole), bytes(packed), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not write {name}")
            loaded = llama_cpp.llama_model_load_from_file(bytes(packed), llama_cpp.llama_model_default_params())
            logits = torch.stack([_logits(loaded, text, model.config.vocab_size) for text in ids.tolist()])
            llama_cpp.llama_model_free(loaded)
            yield name, 8 * packed.stat().st_size / model.num_parameters(), logits
