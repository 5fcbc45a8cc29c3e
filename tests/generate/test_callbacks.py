"""What the user's own code sees during a call, and what its edits do, beside the unpatched model."""

import copy
import warnings

import pytest
import torch
from transformers import DynamicCache

import fastdecode
from tests.generate.test_cache import EMPTY_CACHES
from tests.models import STATE_KINDS, assert_matches_oracle, cache_of, generate, next_turn, pair, prompts

EXACT_DT = {"time_step_min": 1e-9}  # older stock code doesn't clamp dt when it decodes


class Streamer:
    def __init__(self, on_put, on_end=lambda: None):
        self.put, self.end = (lambda tokens: on_put()), on_end


def as_callback(kind, action):
    """Arguments for `generate` that call `action()` once for each token."""
    return {
        "processor": {"logits_processor": [lambda ids, scores: (action(), scores)[1]]},
        "criterion": {"stopping_criteria": [lambda ids, scores: (action(), ids[:, 0] < 0)[1]]},
        "streamer": {"streamer": Streamer(action)},
    }[kind]


def at_call(number, action):
    calls = []
    return lambda: action() if len(calls.append(0) or calls) == number else None


each_callback = pytest.mark.parametrize("callback", ["processor", "criterion", "streamer"])


@each_callback
@pytest.mark.parametrize("kind", ["ours", "dynamic", "static"])
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_a_held_cache_is_current_and_reading_it_changes_nothing(callback, kind, drafts):
    (model, stock), batch = pair("llama"), prompts(9, 4)

    def run(model, cache, **settings):
        seen = []

        def look():
            if columns := int(cache.get_seq_length()):
                seen.append((columns, cache.layers[1].keys[0, :, :columns].clone()))

        return generate(model, batch, past_key_values=cache, **as_callback(callback, look), **settings).sequences, seen

    ours = run(model, EMPTY_CACHES[kind](model.config), assistant_model=stock if drafts else None)
    torch.testing.assert_close(ours, run(stock, DynamicCache()), atol=1e-4, rtol=1e-4)


@each_callback
@pytest.mark.parametrize("kind", ["ours", "dynamic", "static"])
def test_an_edit_of_a_held_cache_takes_effect(callback, kind):
    (model, stock), batch = pair("nemotron_h", EXACT_DT), prompts(9, 9)

    def run(model, cache):
        def edit():
            cache.layers[0].recurrent_states[0] *= -4
            cache.layers[0].conv_states[0].data[:, ::2] = 0
            cache.layers[1].values *= -3
            cache.reorder_cache(torch.tensor([1, 0]))

        settings = as_callback(callback, at_call(3, edit))
        return torch.stack(generate(model, batch, past_key_values=cache, output_logits=True, **settings).logits)

    expected = run(stock, DynamicCache(config=stock.config))
    torch.testing.assert_close(run(model, EMPTY_CACHES[kind](model.config)), expected, atol=1e-3, rtol=0)
    assert not expected.allclose(torch.stack(generate(stock, batch, output_logits=True).logits), atol=0.1)


@pytest.mark.parametrize("kind", ["ours", "dynamic"])
def test_cropping_during_a_call_is_refused_and_loses_nothing(kind):
    model, stock = pair("llama")
    cache = EMPTY_CACHES[kind](model.config)
    batch = next_turn(generate(model, prompts(5), 2, past_key_values=cache).sequences, torch.ones(1, 5), 3)
    with pytest.raises(ValueError, match="not its length"):
        generate(model, batch, past_key_values=cache, **as_callback("criterion", at_call(2, lambda: cache.crop(-8))))
    assert cache.get_seq_length() == 6
    assert_matches_oracle(generate(model, batch, past_key_values=cache), stock, batch["attention_mask"])


@pytest.mark.parametrize("kind", EMPTY_CACHES)
def test_the_cache_is_whole_when_the_stream_ends(kind):
    model, _ = pair("llama")
    cache, seen = EMPTY_CACHES[kind](model.config), []
    generate(
        model,
        prompts(9),
        12,
        past_key_values=cache,
        streamer=Streamer(int, lambda: seen.append(cache.get_seq_length())),
    )
    assert seen == [20]


def negate(module, inputs, output):
    return -output


CHANGES = {
    "rebound": lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data),
    "moved": lambda model: [weight.share_memory_().data.mul_(1.2) for weight in model.parameters()],
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    "hooked-projection": lambda model: model.model.layers[0].mlp.down_proj.register_forward_hook(negate),
    "hooked-mlp": lambda model: model.model.layers[0].mlp.register_forward_hook(negate),
    "falls-back": lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(negate),
}


@each_callback
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
@pytest.mark.filterwarnings("ignore:fastdecode")
def test_a_change_to_the_model_acts_from_the_next_token(callback, change, drafts):
    (model, stock), batch = pair("llama", strict=change != "falls-back"), prompts(9, 4)
    plain, assistant = generate(stock, batch, 12).sequences, copy.deepcopy(stock) if drafts else None

    def run(model, **settings):
        settings |= as_callback(callback, at_call(5, lambda: CHANGES[change](model)))
        return generate(model, batch, 12, eos_token_id=int(plain[0, 10]), **settings).sequences

    expected = run(stock)
    assert run(model, assistant_model=assistant).equal(expected) and not expected[1].equal(plain[1])


def test_an_adapter_switched_off_by_a_processor():
    peft = pytest.importorskip("peft")

    def run(base):
        torch.manual_seed(0)
        model = peft.get_peft_model(
            base, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        )
        switch = as_callback("processor", at_call(4, model.base_model.disable_adapter_layers))
        return model.generate(**prompts(9), max_new_tokens=12, **switch)

    ours, theirs = map(run, pair("llama"))
    assert ours.equal(theirs)


def test_what_a_hook_is_handed_is_its_own_to_keep():
    def collect(model):
        seen = []
        for module in (model.model.layers[1].mlp.down_proj, model.lm_head, model.model.embed_tokens):
            module.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
        generate(model, prompts(9, 9), logits_processor=[lambda ids, scores: scores.mul_(2)])
        return seen

    torch.testing.assert_close(*map(collect, pair("llama")), atol=1e-4, rtol=1e-4)


def test_a_hook_may_read_the_cache_and_move_weights_in_the_middle_of_a_step():
    (model, stock), cache, junk = pair("nemotron_h"), fastdecode.Cache(), []
    batch = next_turn(
        generate(model, prompts(9, 2), 1, past_key_values=cache).sequences, prompts(9, 2)["attention_mask"], 0, 0
    )

    def meddle():
        for tensor in (*model.parameters(), *(each for layer in cache.layers for each in layer.states.values())):
            tensor.share_memory_()
            junk.append(torch.full_like(tensor, torch.nan))

    action = at_call(3, meddle)
    model.model.layers[2].mixer.up_proj.register_forward_hook(lambda *_: action())
    assert_matches_oracle(generate(model, batch, past_key_values=cache), stock, batch["attention_mask"])
    assert junk


def test_a_hook_that_edits_a_stock_cache_is_refused():
    (model, _), cache = pair("llama"), DynamicCache()
    action = at_call(3, lambda: cache.layers[0].keys.zero_())
    model.lm_head.register_forward_hook(lambda *_: [action(), None][1])
    with pytest.raises(ValueError, match="a hook changed the stock cache"):
        generate(model, prompts(4), past_key_values=cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_a_finished_row_has_stocks_scores_and_its_own_state(name, drafts):
    (model, stock), batch = pair(name, EXACT_DT), prompts(9, 9)
    settings = {"eos_token_id": int(generate(stock, batch, 2).sequences[0, -1])}
    drafting = {"assistant_model": stock} if drafts else {}
    output = generate(model, batch, 12, output_scores=True, past_key_values=fastdecode.Cache(), **drafting, **settings)
    torch.testing.assert_close(
        output.scores, generate(stock, batch, 12, output_scores=True, **settings).scores, atol=1e-3, rtol=0
    )
    unseen = cache_of(generate(model, batch, 12, past_key_values=fastdecode.Cache(), **settings))
    assert cache_of(output).lengths == unseen.lengths and unseen.lengths[0] < unseen.lengths[1]
    torch.testing.assert_close(
        *([dict(layer.states) for layer in each.layers] for each in (cache_of(output), unseen)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("at", [7, 9, 10])
def test_an_edit_of_a_weight_in_place_cuts_a_draft_short(at):
    def text(model, **settings):
        def negate(ids, scores):
            if ids.shape[1] == at:
                model.lm_head.weight.neg_()
            return scores

        return generate(model, prompts(6), 12, logits_processor=[negate], **settings).sequences

    model, stock = pair("llama")
    assert text(model, assistant_model=pair("llama")[1]).equal(text(stock))
    assert fastdecode.explain(model).acceptance is not None


@each_callback
@pytest.mark.parametrize("at", [3, 4])
def test_an_edit_through_data_in_a_draft_reaches_the_next_token_and_no_earlier(callback, at):
    def run(model, **settings):
        taps = model.model.layers[0].mixer.conv1d.weight.data  # a commit reads them too
        edit = as_callback(callback, at_call(at, taps.neg_))
        return torch.stack(generate(model, prompts(6), 10, output_logits=True, **edit, **settings).logits)

    model, stock = pair("nemotron_h", EXACT_DT)
    torch.testing.assert_close(run(model, assistant_model=copy.deepcopy(stock)), run(stock), rtol=0, atol=1e-4)
    assert fastdecode.explain(model).acceptance is not None


@pytest.mark.parametrize("output_scores", [False, True])
def test_a_token_that_a_criterion_edits_is_the_one_fed(output_scores):
    def edit(ids, scores):
        if ids.shape[1] == 7:
            ids[:, -1] = 5
        return torch.zeros(len(ids), dtype=torch.bool)

    ours, theirs = (
        generate(each, prompts(5), stopping_criteria=[edit], output_scores=output_scores) for each in pair("llama")
    )
    assert ours.sequences.equal(theirs.sequences)


@pytest.mark.parametrize("change", ["edit", "reorder", "beams"])
def test_an_error_undoes_changes_to_earlier_keys_and_values(change):
    model, _ = pair("llama")
    cache, ids = fastdecode.Cache(), prompts(6, 6)["input_ids"]
    model(ids[:, :5], past_key_values=cache)
    before = cache.layers[0].values.clone()

    def meddle(ids, scores):
        if ids.shape[1] == 9:
            raise InterruptedError
        if change == "edit":
            cache.layers[0].values.mul_(0.5)
        elif change == "reorder":
            cache.reorder_cache(torch.tensor([1, 1]))
        return scores

    with pytest.raises(InterruptedError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the two beams begin from different texts
        beams = {"inputs": ids[:1], "num_beams": 2} if change == "beams" else {"inputs": ids}
        model.generate(**beams, max_new_tokens=8, past_key_values=cache, logits_processor=[meddle])
    assert cache.layers[0].values.equal(before)


def test_a_copy_from_the_middle_of_a_step_is_refused():
    model, _ = pair("llama")
    cache, copies = fastdecode.Cache(), []
    with model.lm_head.register_forward_hook(lambda *_: copies.append(copy.deepcopy(cache))):
        generate(model, prompts(5), 2, past_key_values=cache)
    for each in copies:
        with pytest.raises(ValueError, match="middle of a step"):
            model(torch.tensor([[7]]), past_key_values=each)
    assert len(copies) == 2


def test_weights_that_are_edited_and_restored_within_a_call_leave_no_snapshot():
    def second_turn(model):
        def steer(ids, scores):
            if ids.shape[1] in (13, 20):
                model.get_input_embeddings().weight.data.neg_()
            return scores

        text = generate(model, prompts(12), 12, logits_processor=[steer]).sequences
        return model.generate(text, attention_mask=torch.ones_like(text), max_new_tokens=8)

    assert torch.equal(*map(second_turn, pair("llama", prefix_cache_bytes=1 << 20)))
