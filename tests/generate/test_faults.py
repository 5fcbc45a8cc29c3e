"""Bad input and interruptions: a clear error before any kernel runs, and nothing lost."""

import copy

import pytest
import torch
from transformers import StaticCache

import fastdecode
from fastdecode.blocks.decoder import Decoder
from fastdecode.engine import scheduler
from tests.models import (
    STATE_KINDS,
    VOCABULARY,
    assert_matches_oracle,
    build,
    cache_of,
    generate,
    next_turn,
    oracle,
    pair,
    prompts,
    relative_error,
)

IDS, MASK = prompts(5, 5).values()
BAD_CALLS = {
    f"token id {VOCABULARY} is out of range": {"input_ids": IDS.index_fill(1, torch.tensor([2]), VOCABULARY)},
    "token id -1 is out of range": {"input_ids": IDS.index_fill(1, torch.tensor([0]), -1)},
    "prompt is empty": {"input_ids": IDS[:, :0], "attention_mask": MASK[:, :0]},
    "row 1.*fully masked": {"attention_mask": MASK * torch.tensor([[1], [0]])},
    r"attention_mask must have shape \(2, 5\), got \(2, 4\)": {"attention_mask": MASK[:, 1:]},
    r"attention_mask must have shape \(2, 5\), got \(1, 5\)": {"attention_mask": MASK[:1]},
    r"attention_mask must have shape \(2, 5\), got \(5,\)": {"attention_mask": MASK[0]},
    r"shape \(batch, tokens\)": {"input_ids": IDS[0]},
    "torch.float32": {"input_ids": IDS.float()},
    "width 36, got 7": {"input_ids": None, "inputs_embeds": torch.zeros(2, 5, 7)},
    "beyond the max_length=30": {"max_new_tokens": 26},
    "different caches": {"cache": fastdecode.Cache(), "past_key_values": fastdecode.Cache()},
    "StaticCache has room for 6": {"past_key_values": StaticCache(config=build("llama").config, max_cache_len=6)},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message, monkeypatch):
    model, stock = pair("llama", max_length=30)
    call = {"input_ids": IDS, "attention_mask": MASK, "max_new_tokens": 25}
    with monkeypatch.context() as patched, pytest.raises(ValueError, match=message):
        patched.delattr(Decoder, "embed")  # so no kernel can have run
        model.generate(**{name: value for name, value in (call | BAD_CALLS[message]).items() if value is not None})
    assert_matches_oracle(model.generate(**call, return_dict_in_generate=True), stock, MASK)


def test_a_cache_that_cannot_fit():
    model, stock = pair("llama", max_length=10**12)
    with pytest.raises(MemoryError, match=r"needs .* GB of memory"):
        generate(model, prompts(3))
    output = generate(fastdecode.patch(model, strict=True), prompts(3))
    assert_matches_oracle(output, stock, prompts(3)["attention_mask"])


def test_a_cache_in_the_wrong_place_is_refused_and_stays_usable():
    model, stock = pair("nemotron_h")
    first = generate(model, prompts(5, 2), 3, past_key_values=fastdecode.Cache())
    cache, batch = cache_of(first), next_turn(first.sequences, prompts(5, 2)["attention_mask"], 2, 2)
    with pytest.raises(ValueError, match="another model"):
        generate(pair("nemotron_h", {"seed": 1})[0], batch, past_key_values=cache)
    with pytest.raises(ValueError, match="batch size 2, but the input has 1"):
        generate(model, {name: tensor[:1] for name, tensor in batch.items()}, past_key_values=cache)
    with pytest.raises(ValueError, match="already holds 7 tokens"):
        generate(model, prompts(3, 3), past_key_values=cache)
    with pytest.raises(ValueError, match="out of range"):
        model(torch.full((2, 1), VOCABULARY), past_key_values=cache)
    with pytest.raises(ValueError, match="attention_mask must cover"):
        model(torch.ones(2, 1, dtype=torch.long), attention_mask=torch.ones(2, 3), past_key_values=cache)
    with pytest.raises(TypeError, match="reached stock model code"):
        generate(stock, batch, past_key_values=cache)
    assert_matches_oracle(
        generate(model, batch, past_key_values=cache, output_logits=True), stock, batch["attention_mask"]
    )


def test_a_stock_cache_from_another_model_or_batch_size():
    cache = cache_of(generate(build("llama"), prompts(4), 2))
    for model, batch in [(pair("llama", {"head_dim": 8})[0], prompts(9)), (pair("llama")[0], prompts(9, 9))]:
        with pytest.raises(ValueError, match="another model or batch size"):
            generate(model, batch, past_key_values=cache)


def test_a_text_that_is_not_the_caches_gets_a_warning():
    model, _ = pair("llama")
    cache = cache_of(generate(model, prompts(4), 2, past_key_values=fastdecode.Cache()))
    with pytest.warns(UserWarning, match="don't begin with the tokens in the cache"):
        generate(model, prompts(9, seed=3), past_key_values=cache)


def test_right_padding_gets_a_warning_and_the_unpadded_answer():
    model, stock = pair("nemotron_h")
    batch = {name: tensor.flip(1) for name, tensor in prompts(6, 2).items()}
    with pytest.warns(UserWarning, match="right padding"):
        output = generate(model, batch, output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.parametrize("name", [*STATE_KINDS, "llama_longrope"])
@pytest.mark.parametrize("hook", ["logits_processor", "stopping_criteria"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_aborted_call_leaves_the_cache_as_it_was(name, hook, error):
    model, stock = pair(name)
    first = generate(model, prompts(5, 2), 3, past_key_values=fastdecode.Cache())
    cache, batch = cache_of(first), next_turn(first.sequences, prompts(5, 2)["attention_mask"], 2, 3)

    def abort(input_ids, scores):
        if input_ids.shape[1] > 20:
            raise error
        return scores if hook == "logits_processor" else torch.zeros(2, dtype=torch.bool)

    with pytest.raises(error):
        generate(model, batch, 30, past_key_values=cache, **{hook: [abort]})
    assert cache.lengths == [7, 4]
    assert_matches_oracle(
        generate(model, batch, 3, past_key_values=cache, output_logits=True), stock, batch["attention_mask"]
    )


def test_ctrl_c_in_the_middle_of_a_prefill(monkeypatch):
    monkeypatch.setitem(scheduler.CHUNK_TOKENS, "cpu", 16)
    model, stock = pair("nemotron_h")
    text, cache, run = prompts(50)["input_ids"], fastdecode.Cache(), Decoder.run
    model(text[:, :5], past_key_values=cache)
    untouched = copy.deepcopy(cache)

    def run_once(*arguments, **named):
        run(*arguments, **named)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Decoder, "run", run_once)
        model(text[:, 5:], past_key_values=cache)
    assert cache.layers[0].ssm.equal(untouched.layers[0].ssm)
    assert relative_error(model(text[:, 5:], past_key_values=cache).logits[0], oracle(stock, text[0], 45)) < 5e-4
