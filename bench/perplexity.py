"""SmolLM2's perplexity with quantised weights, as a ratio to fp32's, one token at a time through the decode step.

The quantised models are in bf16, as they would be run.
The text is the prose of Python's own language reference, which every Python carries in `pydoc_data`.
"""

import argparse
import copy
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


def perplexity(model: Any, ids: torch.Tensor) -> float:
    cache = fastdecode.Cache()
    steps = (model(column, past_key_values=cache).logits[:, 0] for column in ids[:, :-1].split(1, dim=1))
    return float(torch.stack([F.cross_entropy(*pair) for pair in zip(steps, ids.T[1:], strict=True)]).mean().exp())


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
    found = {"fp32": perplexity(model, ids)}
    found |= {
        dtype: perplexity(fastdecode.quantize(copy.deepcopy(model).bfloat16(), dtype), ids)
        for dtype in ("int8", "int4")
    }
    print(
        present.table(
            [
                {"weights": name, "perplexity": f"{value:.2f}", "ratio": f"{value / found['fp32']:.3f}"}
                for name, value in found.items()
            ]
        )
    )


if __name__ == "__main__":
    main()
