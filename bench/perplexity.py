"""SmolLM2's perplexity with quantised weights, as a ratio to fp32's, beside llama.cpp's if that is installed.

The quantised models are in bf16, as they would be run. Each reads the text one token at a time, and again as a prompt.
The text is the prose of Python's own language reference, which every Python carries in `pydoc_data`.
"""

import argparse
import copy
import importlib.util
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastdecode
from fastdecode.measure import present

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 8


def prose() -> str:
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(
        dict.fromkeys(" ".join(part.split()) for part in paragraphs if len(part) > 250 and part[0].isalpha())
    )


def perplexity(logits: torch.Tensor, ids: torch.Tensor) -> float:
    return float(F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten()).exp())


def by_token(model: Any, ids: torch.Tensor) -> torch.Tensor:
    cache = fastdecode.Cache()
    return torch.cat([model(column, past_key_values=cache).logits for column in ids.split(1, dim=1)], dim=1)


def as_prompt(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, past_key_values=fastdecode.Cache()).logits


def ours(model: Any, weights: str, ids: torch.Tensor) -> tuple[str, float, torch.Tensor, torch.Tensor | None]:
    model = fastdecode.quantize(copy.deepcopy(model).bfloat16(), weights)
    bits = 8 * sum(each.nbytes for each in model.parameters()) / model.num_parameters()
    return weights, bits, as_prompt(model, ids), by_token(model, ids)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=3072, help=f"cut into {ROWS} texts")
    tokens = parser.parse_args().tokens // ROWS * ROWS
    ids = (
        AutoTokenizer.from_pretrained(TRAINED)(prose()[: 8 * tokens], return_tensors="pt")
        .input_ids[0, :tokens]
        .view(ROWS, -1)
    )
    model = fastdecode.patch(AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.float32), strict=True)
    exact, rows = as_prompt(model, ids), []
    base, exact = perplexity(exact, ids), exact.flatten(0, 1).log_softmax(-1)

    def add(name: str, bits: float, logits: torch.Tensor, stepped: torch.Tensor | None = None) -> None:
        divergence = F.kl_div(
            logits.flatten(0, 1).float().log_softmax(-1), exact, reduction="batchmean", log_target=True
        )
        rows.append(
            {
                "weights": name,
                "bits": bits,
                "ratio, as a prompt": f"{perplexity(logits, ids) / base:.3f}",
                "ratio, by token": None if stepped is None else f"{perplexity(stepped, ids) / base:.3f}",
                "KL divergence": f"{divergence:.4f}",
            }
        )

    for weights in ("int8", "int4"):
        add(*ours(model, weights, ids))
    if importlib.util.find_spec("llama_cpp"):
        from llama_cpp_logits import quantised_logits

        for found in quantised_logits(model, ids):
            add(*found)
    print(f"In fp32 the perplexity is {base:.2f}.\n\n{present.table(rows)}")


if __name__ == "__main__":
    main()
