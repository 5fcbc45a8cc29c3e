"""Caches that users hold: ours, and transformers' own."""

import copy
import io
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

import fastdecode
from fastdecode.engine.runner import Runner
from tests.models import (
    STATE_KINDS,
    WINDOW,
    assert_matches_oracle,
    cache_of,
    generate,
    next_turn,
    oracle,
    pair,
    prompts,
    relative_error,
)

EMPTY_CACHES = {
    "ours": lambda config: fastdecode.Cache(),
    "bare-dynamic": lambda config: DynamicCache(),
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config=config, max_cache_len=64),
}


def filled(model, batch, steps):
    """A cache of ours, after a call."""
    return cache_of(generate(model, batch, steps, past_key_values=fastdecode.Cache()))


def contents(cache):
    return [tensor.clone() for layer in cache.layers for tensor in layer.states.values()]


def same(these, those):
    return all(this.equal(that) for this, that in zip(these, those, strict=True))


@pytest.fixture
def tokens_run(monkeypatch):
    """The real tokens of each row in each prefill."""
    counted, run = [], Runner.run

    def counting(self, store, plan):
        if plan.kind == "prefill":
            by_slot = sorted(zip((row.slot for row in plan.rows), map(len, plan.tokens), strict=True))
            counted.append([count for _, count in by_slot])
        return run(self, store, plan)

    monkeypatch.setattr(Runner, "run", counting)
    return counted


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("kind", EMPTY_CACHES)
def test_an_explicit_cache_is_filled_and_continued_from(name, kind, tokens_run):
    model, stock = pair(name)
    cache, batch = EMPTY_CACHES[kind](model.config), prompts(7, 3)
    output = generate(model, batch, 4, past_key_values=cache, use_cache=False)
    assert cache_of(output) is cache
    assert cache.get_seq_length() == 10
    for seed, lengths in enumerate([(1, 4), (3, 1)]):
        batch = next_turn(output.sequences, batch["attention_mask"], *lengths, seed=seed)
        output = generate(model, batch, 2, past_key_values=cache, output_logits=True)
        assert_matches_oracle(output, stock, batch["attention_mask"])
    assert tokens_run == [[7, 3], [2, 5], [4, 2]]


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_stock_caches_pass_between_stock_code_and_ours(name, kind):
    model, stock = pair(name)
    cache, batch = EMPTY_CACHES[kind](model.config), prompts(9, 4)
    for turn in (stock, model, stock, model):
        output = generate(turn, batch, 3, past_key_values=cache, output_logits=True, disable_compile=True)
        if turn is model or name != "nemotron_h":  # older stock code doesn't clamp dt when it decodes
            assert_matches_oracle(output, stock, batch["attention_mask"])
        batch = next_turn(output.sequences, batch["attention_mask"], 0, 0)


@pytest.mark.parametrize("keyword", ["cache", "past_key_values", "cache_params"])
def test_every_name_for_the_cache(keyword):
    model, stock = pair("nemotron_h")
    cache, batch = fastdecode.Cache(), prompts(5)
    text = model.generate(**batch, max_new_tokens=4, **{keyword: cache})
    logits = model(text[:, -1:], **{keyword: cache}).logits[0]
    assert cache.lengths == [9]
    assert relative_error(logits, oracle(stock, text[0], 1)) < 5e-4


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("kind", ["ours", "dynamic"])
@pytest.mark.parametrize("hide_padding", [True, False])
def test_a_turn_after_rows_that_finished_early(name, kind, hide_padding):
    model, stock = pair(name)
    batch = prompts(7, 3)
    eos = int(generate(model, batch, 2).sequences[0, -1])
    output = generate(model, batch, 6, eos_token_id=eos, past_key_values=EMPTY_CACHES[kind](model.config))
    assert (output.sequences[0, -3:] == 0).all()
    batch = next_turn(output.sequences, batch["attention_mask"], 2, 3)
    if hide_padding:
        batch["attention_mask"][0, 9:13] = 0
    output = generate(model, batch, 3, past_key_values=cache_of(output), output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("rows", [[1, 0], [0], [1, 0, 0]])
def test_a_turn_after_moving_rows_of_a_stock_cache_that_finished_early(name, rows):
    model, stock = pair(name)
    batch = prompts(7, 3)
    eos = int(generate(model, batch, 2).sequences[0, -1])
    output = generate(model, batch, 6, eos_token_id=eos)
    cache_of(output).reorder_cache(torch.tensor(rows))
    batch = next_turn(output.sequences, batch["attention_mask"], 2, 3)
    batch["attention_mask"][0, 9:13] = 0
    batch = {key: each[rows] for key, each in batch.items()}
    output = generate(model, batch, 3, past_key_values=cache_of(output), output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])


def test_only_the_new_tokens_with_a_mask_for_the_whole_text():
    model, _ = pair("llama")
    first = generate(model, prompts(7, 3), 4, past_key_values=fastdecode.Cache())
    batch = next_turn(first.sequences, prompts(7, 3)["attention_mask"], 2, 3)
    new = batch | {"input_ids": batch["input_ids"][:, 10:]}
    continued = generate(model, new, 5, past_key_values=cache_of(first))
    assert continued.sequences[:, -5:].equal(generate(model, batch, 5).sequences[:, -5:])


@pytest.mark.parametrize("name", STATE_KINDS)
def test_later_calls_leave_a_cache_alone_and_deepcopy_forks_it(name):
    model, stock = pair(name)
    first = generate(model, prompts(9, 2), 4, past_key_values=fastdecode.Cache())
    cache = cache_of(first)
    views, before = cache.layers, contents(cache)
    generate(model, prompts(12, 12, seed=5))
    for seed in (1, 2):
        batch = next_turn(first.sequences, prompts(9, 2)["attention_mask"], 3, 3, seed=seed)
        output = generate(model, batch, past_key_values=copy.deepcopy(cache), output_logits=True)
        assert_matches_oracle(output, stock, batch["attention_mask"])
    assert same(contents(cache), before)
    del first, cache
    for seed in range(3):
        generate(model, prompts(12, 12, seed=seed))
    assert same([tensor for layer in views for tensor in layer.states.values()], before)


@pytest.mark.parametrize("name", [*STATE_KINDS, "falcon_alibi"])
def test_a_hand_written_loop_uses_the_captured_step(name, tokens_run):
    model, stock = pair(name)
    text, cache = prompts(30)["input_ids"], fastdecode.Cache()
    pieces = text.split([7, 1, 1, 12, 1, 7, 1], dim=1)
    logits = torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], dim=1)
    assert relative_error(logits[0], oracle(stock, text[0], 30)) < 5e-4
    assert tokens_run == [[7], [12], [7]]
    assert fastdecode.explain(model).captures == 1


def test_forward_gives_a_padded_batch_its_logits_in_place():
    model, stock = pair("nemotron_h")
    batch = prompts(9, 4)
    logits = model(**batch, past_key_values=fastdecode.Cache()).logits
    assert relative_error(logits[1, -4:], oracle(stock, batch["input_ids"][1, -4:], 4)) < 5e-4
    last, _ = model(**batch, past_key_values=fastdecode.Cache(), logits_to_keep=2, return_dict=False)
    assert relative_error(last, logits[:, -2:]) < 5e-4


def test_state_can_be_read_and_edited():
    model, stock = pair("nemotron_h")
    text = prompts(8)["input_ids"]
    ours, theirs = fastdecode.Cache(), DynamicCache(config=stock.config)
    with torch.no_grad():
        model(text, past_key_values=ours)
        stock(text, past_key_values=theirs)
    torch.testing.assert_close(ours.layers[0].ssm, theirs.layers[0].recurrent_states[0], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(ours.layers[1].keys, theirs.layers[1].keys, atol=1e-5, rtol=1e-4)
    assert ours.layers[2].ssm is None and ours.layers[2].keys is None

    unedited = model(text[:, :2], past_key_values=copy.deepcopy(ours)).logits
    ours.layers[0].ssm[:, 2:] = 0
    theirs.layers[0].recurrent_states[0][:, 2:] = 0
    ours.layers[1].values.mul_(3)
    theirs.layers[1].values.mul_(3)
    edited = model(text[:, :2], past_key_values=ours).logits
    with torch.no_grad():
        assert relative_error(edited, stock(text[:, :2], past_key_values=theirs).logits) < 5e-4
    assert relative_error(edited, unedited) > 0.05


def test_a_view_shows_nothing_of_an_earlier_call():
    model, _ = pair("llama")
    model.generate(**prompts(20, 20), max_new_tokens=2)
    cache = filled(model, prompts(9, 2), 1)
    assert not cache.layers[0].keys[1, :, 2:].any()


def test_the_cache_is_sized_by_the_request_and_mistrals_stops_at_its_window():
    sizes = {}
    for name in ("llama", "mistral"):
        model, _ = pair(name, {"max_position_embeddings": 10**9})
        for length in (20, 700):
            sizes[name, length] = filled(model, prompts(length), 2).texts.store.capacity
    assert sizes == {("llama", 20): 256, ("llama", 700): 1024, ("mistral", 20): WINDOW, ("mistral", 700): WINDOW}


def test_crop_select_and_repeat():
    model, stock = pair("llama")
    batch = prompts(9, 4)
    cache = filled(model, batch, 5)
    cache.crop(-6)
    cache.batch_select_indices(torch.tensor([1]))
    cache.batch_repeat_interleave(3)
    batch = {name: tensor[[1, 1, 1]] for name, tensor in batch.items()}
    output = generate(model, batch, past_key_values=cache, do_sample=True, output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.parametrize("name", ["nemotron_h", "mistral"])
def test_cropping_what_has_no_past_is_refused(name):
    cache = filled(pair(name)[0], prompts(9), 2)
    with pytest.raises(ValueError, match="can't be cropped"):
        cache.crop(-1)
    assert cache.lengths == [10]


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("ours", [False, True])
def test_a_saved_cache_goes_on_in_another_copy_of_the_model(name, ours):
    model, stock = pair(name)
    first = generate(model, prompts(9, 2), 4, past_key_values=fastdecode.Cache() if ours else None)
    batch = next_turn(first.sequences, prompts(9, 2)["attention_mask"], 1, 3)
    file = io.BytesIO()
    torch.save(cache_of(first), file)
    file.seek(0)
    for loaded in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(cache_of(first)))):
        output = generate(pair(name)[0], batch, past_key_values=loaded, output_logits=True)
        assert_matches_oracle(output, stock, batch["attention_mask"])


def test_assigning_to_a_state_edits_it_once_and_a_wrong_shape_is_refused():
    model, _ = pair("nemotron_h")
    layer = (cache := filled(model, prompts(5), 1)).layers[0]
    before = layer.ssm.clone()
    layer.ssm *= 0.5
    layer.states["ssm"] = 4 * layer.ssm
    layer.recurrent_states[0] = layer.ssm.flip(1)
    with pytest.raises(ValueError, match="only its values"):
        layer.ssm = before[:, :1]
    assert cache.layers[0].ssm.equal(2 * before.flip(1))


def test_our_cache_answers_as_stocks_does():
    model, stock = pair("gemma3_text")
    ours = filled(model, prompts(4), 1)
    theirs = cache_of(generate(stock, prompts(4), 1))
    assert (len(ours), ours.is_sliding, ours.layers[1].get_seq_length()) == (2, theirs.is_sliding, 4)
    torch.testing.assert_close(list(ours), list(theirs), atol=1e-4, rtol=1e-4)


def test_a_view_of_recurrent_state_stays_live_while_the_cache_grows():
    (model, stock), text, cache = pair("nemotron_h"), prompts(300)["input_ids"], fastdecode.Cache()
    model(text[:, :250], past_key_values=cache)
    ssm = cache.layers[0].ssm
    assert relative_error(model(text[:, 250:], past_key_values=cache).logits[0], oracle(stock, text[0], 50)) < 5e-4
    model(text[:, :1], past_key_values=cache)
    ssm.zero_()
    assert not cache.layers[0].ssm.any()


@pytest.mark.parametrize("moved", ["weights", "state"])
def test_memory_that_moves_between_calls_is_followed(moved):
    (model, stock), text, cache = pair("nemotron_h"), prompts(9)["input_ids"], fastdecode.Cache()
    for piece in text[:, :8].split([7, 1], dim=1):
        model(piece, past_key_values=cache)
    states = [tensor for layer in cache.layers for tensor in layer.states.values()]
    tensors = [tensor.share_memory_() for tensor in (states if moved == "state" else model.parameters())]
    _in_the_freed_memory = [torch.full_like(tensor, torch.nan) for tensor in 4 * tensors]
    assert relative_error(model(text[:, 8:], past_key_values=cache).logits[0], oracle(stock, text[0], 1)) < 5e-4


@pytest.mark.parametrize("kind", ["bare-dynamic", "recording"])
def test_a_stock_cache_that_keeps_its_past_gets_true_keys_beyond_the_window(kind):
    def run(model):
        cache = DynamicCache(config=None if kind == "bare-dynamic" else model.config)
        cache.activate_past_recording()
        generate(model, prompts(9), 12, past_key_values=cache)
        return [(layer.keys, layer.values) for layer in cache.layers]

    model, stock = pair("mistral")
    with torch.no_grad():
        stock(generate(stock, prompts(9), 11).sequences, past_key_values=(whole := DynamicCache()))
    torch.testing.assert_close(run(model), [(layer.keys, layer.values) for layer in whole.layers], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("change", ["crop", "roll", "other-instance"])
def test_a_stock_cache_with_a_finished_row_is_still_the_users(kind, change):
    (model, stock), batch = pair("llama"), prompts(9, 9)
    eos = int(generate(stock, batch, 3).sequences[0, -1])

    def run(first, second):
        cache = EMPTY_CACHES[kind](first.config)
        text = generate(first, batch, 12, eos_token_id=eos, past_key_values=cache).sequences
        if change == "crop":
            if not hasattr(cache.layers[0], "crop"):
                pytest.skip("this version's cache can't be cropped")
            cache.crop(-16)
        if change == "roll":
            cache.layers[0].values.copy_(cache.layers[0].values.roll(1, 1))
        return generate(second, {"input_ids": text, "attention_mask": torch.ones_like(text)}, past_key_values=cache)

    assert run(model, copy.deepcopy(model) if change == "other-instance" else model).sequences.equal(
        run(stock, stock).sequences
    )


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_longrope_reads_a_stock_caches_text_again(kind):
    model, stock = pair("llama_longrope")
    cache, batch = EMPTY_CACHES[kind](model.config), prompts(9)
    for steps in (3, 12, 3):
        output = generate(model, batch, steps, past_key_values=cache, output_logits=True)
        assert_matches_oracle(output, stock, batch["attention_mask"])
        batch = next_turn(output.sequences, batch["attention_mask"], 2)


def test_longrope_refuses_a_text_that_it_cannot_read_again():
    model, _ = pair("llama_longrope")
    embeddings = model.get_input_embeddings()(prompts(14)["input_ids"]).detach()
    with pytest.raises(ValueError, match="passed LongRoPE's original length"):
        model.generate(inputs_embeds=embeddings, max_new_tokens=6)


def test_longrope_after_a_crop_back_to_its_original_length():
    model, stock = pair("llama_longrope")
    ids = prompts(12)["input_ids"]
    cache = pickle.loads(pickle.dumps(filled(model, prompts(12), 10)))
    cache.crop(11)
    assert relative_error(model(ids[:, -1:], past_key_values=cache).logits[:, 0], stock(ids).logits[:, -1]) < 5e-4


@pytest.mark.parametrize("wanted", [0, 2, -2, 9, slice(1, 3), [4, 1], torch.tensor([0])], ids=str)
def test_logits_to_keep_means_what_it_does_in_stock(wanted):
    model, stock = pair("llama")
    ours = model(**prompts(6), past_key_values=fastdecode.Cache(), logits_to_keep=wanted).logits
    torch.testing.assert_close(ours, stock(**prompts(6), logits_to_keep=wanted).logits, rtol=0, atol=1e-3)
