"""Trained weights and a real tokenizer."""

import copy
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, MistralConfig, TextIteratorStreamer, pipeline

import fastdecode
from tests.models import assert_matches_oracle, expected_logits, generate
from tests.support import TRITON, smollm2

pytestmark = pytest.mark.download
QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(smollm2(), padding_side="left")


@pytest.fixture(scope="module")
def stock():
    return AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.float32)


@pytest.fixture(scope="module")
def model():
    return fastdecode.patch(AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.float32), strict=True)


@pytest.fixture(scope="module")
def chat(tokenizer):
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")


def test_stocks_greedy_text(model, stock, chat):
    expected = stock.generate(**chat, max_new_tokens=100)
    assert expected.shape[1] == chat["input_ids"].shape[1] + 100
    assert model.generate(**chat, max_new_tokens=100).equal(expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [TRITON])
def test_stocks_tokens_through_the_triton_kernels_in_the_compiled_step(backend, stock, tokenizer, monkeypatch):
    """The interpreter's time goes by programs, so each takes more rows of a weight than it would on a GPU."""
    from fastdecode.kernels import linear

    choose = linear._choose
    monkeypatch.setattr(linear, "_choose", lambda *call: (tiling := choose(*call)) and tiling._replace(outputs=512))
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    model = fastdecode.patch(copy.deepcopy(stock), backend=backend, compile=True, strict=True)
    settings = {"max_new_tokens": 6, "repetition_penalty": 1.1}
    assert model.generate(**inputs, **settings).equal(stock.generate(**inputs, **settings))
    report = fastdecode.explain(model)
    assert (report.backend, report.picks, report.steps[0].method) == ("triton", {"in the step": 1}, "torch.compile")


def test_bfloat16_is_no_further_from_the_oracle_than_stock(stock, chat):
    half = AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.bfloat16)  # mapped from the file, unaligned
    output = generate(fastdecode.patch(half, strict=True), chat, 30, output_logits=True)
    expected, theirs = (expected_logits(each, output.sequences, chat["attention_mask"]) for each in (stock, half))
    assert (torch.stack(output.logits, dim=1) - expected).norm() <= (theirs - expected).norm()


def test_as_a_mistral_with_a_small_window(stock, chat):
    settings = {
        key: value for key, value in stock.config.to_dict().items() if key not in ("model_type", "architectures")
    }
    mistral = AutoModelForCausalLM.from_pretrained(
        smollm2(), config=MistralConfig(**settings, sliding_window=11)
    ).float()
    output = generate(fastdecode.patch(copy.deepcopy(mistral), strict=True), chat, 20, output_logits=True)
    assert_matches_oracle(output, mistral, chat["attention_mask"])


def test_a_pipeline_with_a_chat_and_with_a_batch(model, stock, tokenizer):
    ours, theirs = (
        pipeline("text-generation", model=each, tokenizer=tokenizer, device="cpu") for each in (model, stock)
    )
    before = fastdecode.explain(model).fast_calls
    settings = {"max_new_tokens": 8, "do_sample": False, "batch_size": 2}
    for given in (QUESTION, ["The capital of France is", "One, two,"]):
        assert ours(given, **settings) == theirs(given, **settings)
    assert fastdecode.explain(model).fast_calls == before + 2


def test_stop_strings_and_a_streamer_in_a_thread(model, tokenizer):
    inputs = tokenizer("1, 2, 3, 4,", return_tensors="pt")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120)
    settings = {"streamer": streamer, "stop_strings": [", 8"], "tokenizer": tokenizer, "max_new_tokens": 50}
    thread = threading.Thread(target=model.generate, kwargs=dict(inputs) | settings)
    thread.start()
    assert "".join(streamer) == " 5, 6, 7, 8"
    thread.join()
