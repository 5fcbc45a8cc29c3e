"""A NemotronH that was really trained, by train.py, gives stock's text."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import fastdecode
from tests.support import NATIVE, TRITON
from tests.trained.train import FOLDER, encode

PROMPT = encode("The value of the expression is ")[None]


def load():
    return AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)


def test_it_has_learnt_something():
    ids = encode("If the object is not a sequence, then an exception is raised.")[None]
    assert load()(ids, labels=ids).loss < 1.5  # a guess gives 4.9


@pytest.mark.parametrize(
    ("backend", "device", "new"),
    [
        pytest.param("native", "cpu", 200, marks=NATIVE.marks),
        pytest.param("triton", "cpu", 5, marks=TRITON.marks),
        pytest.param("triton", "cuda", 200, marks=pytest.mark.gpu),
    ],
)
def test_stocks_tokens_in_the_compiled_step(backend, device, new, request):
    if device == "cpu":
        request.getfixturevalue("traced")
    model = fastdecode.patch(load().to(device), backend=backend, compile=True, strict=True)
    text = model.generate(PROMPT.to(device), max_new_tokens=new).cpu()
    with torch.no_grad():
        expected = load()(text[:, :-1], use_cache=False).logits[0, -new:].argmax(-1)
    assert text[0, -new:].equal(expected)
    report = fastdecode.explain(model)
    assert (report.backend, report.steps[0].method) == (backend, "torch.compile")
