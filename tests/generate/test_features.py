"""The features of `generate`, on the fast path."""

import copy
import threading

import pytest
import torch
from transformers import LogitsProcessor, StoppingCriteria, TopKLogitsWarper
from transformers.generation import BaseStreamer

import fastdecode
from tests.models import (
    FAMILIES,
    STATE_KINDS,
    VOCABULARY,
    assert_matches_oracle,
    cache_of,
    expected_logits,
    generate,
    pair,
    prompts,
    relative_error,
)
from tests.support import NATIVE, TRITON


class Collector(BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


class PreferEven(LogitsProcessor):
    def __call__(self, input_ids, scores):
        scores[:, ::2] += input_ids[:, -1:] % 3
        return scores


class StopAfterMultipleOfFive(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 5 == 0


def early_stops(stock, batch):
    """EOS ids that end the first two rows, at different steps."""
    text = stock.generate(**batch, max_new_tokens=6, use_cache=False)
    return [int(text[0, -5]), int(text[1, -2])]


FEATURES = {
    "several-eos": lambda stops: {"eos_token_id": stops},
    "min-new-tokens": lambda stops: {"eos_token_id": stops, "min_new_tokens": 4},
    "min-length": lambda stops: {"eos_token_id": stops, "min_length": 12},
    "repetition": lambda stops: {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "eos_token_id": stops},
    "suppress": lambda stops: {"suppress_tokens": stops, "forced_eos_token_id": 9},
    "processor": lambda stops: {"logits_processor": [PreferEven()]},
    "criterion": lambda stops: {"stopping_criteria": [StopAfterMultipleOfFive()], "eos_token_id": stops},
    "criterion-without-eos": lambda stops: {"stopping_criteria": [StopAfterMultipleOfFive()]},
    "allowed-tokens": lambda stops: {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row + 3, 60, 4))},
    "no-cache": lambda stops: {"use_cache": False},
}


@pytest.mark.parametrize("name", ["nemotron_h", "mistral"])
@pytest.mark.parametrize("feature", FEATURES)
def test_same_text_and_stream_as_stock(name, feature):
    model, stock = pair(name)
    batch = prompts(8, 3, 5)
    settings = FEATURES[feature](early_stops(stock, batch)) | {"max_new_tokens": 12}
    ours, theirs = Collector(), Collector()
    expected = stock.generate(**batch, **(settings | {"use_cache": False}), streamer=theirs)
    assert model.generate(**batch, **settings, streamer=ours).equal(expected)
    assert ours.seen == theirs.seen


def test_scores_and_logits_are_stocks():
    model, stock = pair("llama")
    settings = {"output_scores": True, "output_logits": True, "repetition_penalty": 1.5}
    ours, theirs = (generate(each, prompts(6, 2), **settings) for each in (model, stock))
    for kind in ("scores", "logits"):
        assert relative_error(torch.stack(ours[kind]), torch.stack(theirs[kind])) < 5e-4


@pytest.mark.parametrize("backend", [NATIVE, "reference", TRITON])
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_the_repetition_penalty_is_applied_in_the_step(backend, drafts):
    model, stock = pair("llama", {"num_hidden_layers": 1}, backend=backend)
    batch, steps = prompts(8, 3), 5 if backend == "triton" else 40
    for penalty in (1.7, 0.6):
        settings = {"repetition_penalty": penalty, "max_new_tokens": steps, "min_new_tokens": 3, "eos_token_id": 9}
        expected = stock.generate(**batch, **settings, use_cache=False)
        assert model.generate(**batch, **settings, assistant_model=stock if drafts else None).equal(expected)
    assert not expected.equal(stock.generate(**batch, **(settings | {"repetition_penalty": 1.0})))
    assert fastdecode.explain(model).picks == {"in the step": 2}


def test_explain_says_where_tokens_are_picked():
    model, _ = pair("llama")
    generate(model, prompts(4), do_sample=True, repetition_penalty=1.05, top_p=0.8, top_k=20, temperature=0.7)
    assert "in the step (1×)" in fastdecode.explain(model) and "on the host" not in fastdecode.explain(model)
    generate(model, prompts(4), logits_processor=[PreferEven()])
    assert fastdecode.explain(model).picks == {"in the step": 1, "on the host": 1}


def test_guidance():
    model, stock = pair("llama")
    settings = {"guidance_scale": 2.0, "negative_prompt_ids": prompts(3, seed=4)["input_ids"], "max_new_tokens": 8}
    assert model.generate(**prompts(6), **settings).equal(stock.generate(**prompts(6), **settings))


@pytest.mark.parametrize("name", STATE_KINDS)
def test_inputs_embeds(name):
    model, _ = pair(name)
    batch = prompts(9, 4)
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    from_embeddings = model.generate(inputs_embeds=embeddings, attention_mask=batch["attention_mask"], max_new_tokens=6)
    assert from_embeddings.equal(model.generate(**batch, max_new_tokens=6)[:, 9:])


@pytest.mark.parametrize("name", [*FAMILIES, "nemotron_h_biased"])
def test_beam_search_equals_the_uncached_search_of_each_row(name):
    model, stock = pair(name)
    batch = prompts(7, 3)
    settings = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 9}
    ours = model.generate(**batch, **settings)
    for row, length in enumerate((7, 3)):
        expected = stock.generate(batch["input_ids"][row : row + 1, -length:], use_cache=False, **settings)
        assert ours[2 * row : 2 * row + 2, -9:].equal(expected[:, -9:])
    assert fastdecode.explain(model).captures == 1


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0},
        {"top_k": 5, "temperature": 2.0},
        {"top_k": 0, "top_p": 0.6, "temperature": 0.8},
        {"top_k": 30, "top_p": 0.9, "min_p": 0.2},
        {"top_k": 0, "typical_p": 0.5},
    ],
    ids=str,
)
def test_sampling_has_stocks_distribution(settings, backend):
    """The second token comes from the captured step."""
    model, stock = pair("llama", {"num_hidden_layers": 1}, backend=backend)
    rows, prompt = 3000, prompts(2)
    drawn = model.generate(**prompt, do_sample=True, num_return_sequences=rows, max_new_tokens=2, **settings)[:, 2:]
    assert drawn.shape == (rows, 2)
    texts = torch.cat([prompt["input_ids"].expand(rows, -1), drawn[:, :1]], dim=1)
    for step, context in enumerate((texts[:, :2], texts)):
        scores = generate(stock, {"input_ids": context}, 1, do_sample=True, output_scores=True, **settings).scores[0]
        chances = scores.softmax(-1)
        assert (chances.gather(1, drawn[:, step, None]) > 0).all()
        expected, variance = chances.sum(0), (chances * (1 - chances)).sum(0)
        seen = drawn[:, step].bincount(minlength=VOCABULARY)
        common = expected >= 5
        deviations = ((seen - expected) ** 2 / variance)[common]
        assert deviations.mean() < 1 + 5 * (2 / len(deviations)) ** 0.5  # five standard deviations of chi-squared


def test_sampling_repeats_under_a_seed_on_either_loop():
    model, _ = pair("nemotron_h")

    def sample(seed, **extra):
        torch.manual_seed(seed)
        return generate(model, prompts(5, 2), 20, do_sample=True, top_p=0.9, **extra).sequences

    assert sample(1).equal(sample(1))
    assert sample(1).equal(sample(1, output_scores=True))
    assert not sample(1).equal(sample(2))


def test_warpers_in_an_unusual_order_keep_that_order():
    model, stock = pair("llama")
    settings = {
        "do_sample": True,
        "top_k": 0,
        "top_p": 0.7,
        "temperature": 3.0,
        "logits_processor": [TopKLogitsWarper(3)],
    }
    output = generate(model, prompts(*[4] * 20), 10, **settings)
    best = expected_logits(stock, output.sequences, torch.ones(20, 4)).topk(3).indices
    assert (best == output.sequences[:, 4:, None]).any(-1).all()


def test_sampling_from_nan_is_an_error():
    model, _ = pair("llama")
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(RuntimeError, match="nan"):
        model.generate(**prompts(3), do_sample=True, max_new_tokens=3)


def test_an_unlimited_budget_with_an_early_eos():
    model, stock = pair("llama")
    batch = prompts(8, 3)
    output = model.generate(**batch, max_new_tokens=10**9, eos_token_id=early_stops(stock, batch))
    assert output.shape[1] <= 8 + 5
    assert fastdecode.explain(model).cache_bytes < 1e7


@pytest.mark.parametrize("name", STATE_KINDS)
def test_running_ahead_changes_neither_text_nor_state(name, monkeypatch):
    """On a GPU the next step is queued before a token is read, so one step runs after the last EOS."""
    model, stock = pair(name)
    batch = prompts(8, 3)
    stops = early_stops(stock, batch)
    plain = generate(model, batch, 12, eos_token_id=stops, past_key_values=fastdecode.Cache())
    monkeypatch.setattr("fastdecode.engine.runner.QUEUES_STEPS", ["cpu"])
    ahead = generate(model, batch, 12, eos_token_id=stops, past_key_values=fastdecode.Cache())
    assert ahead.sequences.equal(plain.sequences)
    assert cache_of(ahead).lengths == cache_of(plain).lengths
    for ours, theirs in zip(cache_of(ahead).layers, cache_of(plain).layers, strict=True):
        assert all(tensor.equal(theirs.states[name]) for name, tensor in ours.states.items())


@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("lengths", [(14,), (14, 5)])
def test_mistral_whatever_attention_the_config_names(implementation, lengths):
    model, stock = pair("mistral")
    model.config._attn_implementation_internal = implementation
    batch = prompts(*lengths)
    output = generate(model, batch, cache_implementation="sliding_window", output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.parametrize("name", ["llama", "falcon_alibi"])
def test_a_static_cache_without_use_cache(name):
    model, stock = pair(name)
    batch = prompts(9, 2)
    output = generate(model, batch, cache_implementation="static", use_cache=False, output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.parametrize("name", STATE_KINDS)
def test_threads_get_their_serial_results(name):
    model, stock = pair(name)
    batches = [prompts(3 + seed, 2, seed=seed) for seed in range(4)]
    outputs = {}

    def work(index):
        outputs[index] = [generate(model, batches[index], 25) for _ in range(3)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, batch in enumerate(batches):
        for output in outputs[index]:
            assert_matches_oracle(output, stock, batch["attention_mask"])


def test_inference_mode_mixed_with_no_grad_and_autocast():
    model, stock = pair("nemotron_h")
    batch = prompts(6, 2)
    with torch.inference_mode():
        first = generate(model, batch, 3)
        fork = copy.deepcopy(cache_of(first))
    batch = {"input_ids": first.sequences, "attention_mask": torch.cat([batch["attention_mask"], torch.ones(2, 3)], 1)}
    for mode, cache in [
        (torch.no_grad(), cache_of(first)),
        (torch.inference_mode(), fork),
        (torch.autocast("cpu"), None),
    ]:
        with mode:
            output = generate(model, batch, past_key_values=cache, output_logits=True)
        assert_matches_oracle(output, stock, batch["attention_mask"])
