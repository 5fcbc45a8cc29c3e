"""saved-1 is a NemotronH with experts in version 1 of fastdecode/checkpoints/saved.py, with every kind of weight.

Its tokens are those of a plain model with the same values.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import fastdecode


def test_a_saved_quantised_model():
    folder = Path(__file__).with_name("saved-1")
    expected = json.loads((folder / "expected.json").read_text())
    model = fastdecode.patch(AutoModelForCausalLM.from_pretrained(folder), strict=True, backend="reference")
    text = model.generate(torch.tensor([expected["prompt"]]), max_new_tokens=len(expected["tokens"]))
    assert text[0].tolist() == expected["prompt"] + expected["tokens"]
