"""Rows join, leave and end on their own, and the work follows their real tokens."""

import random
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from transformers import MaxTimeCriteria, StoppingCriteriaList

import fastdecode
from fastdecode.blocks import projection
from fastdecode.cache.store import Store
from fastdecode.engine.batch import Batch
from fastdecode.engine.chunks import fair_shares
from fastdecode.engine.row import Row
from fastdecode.engine.runner import Plan, Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.hf.runtime import runtime_of
from fastdecode.native.tape import Tape
from fastdecode.ops.modes import plain_modes
from fastdecode.ops.registry import observing
from tests.models import STATE_KINDS, assert_matches_oracle, cache_of, expected_logits, generate, pair, prompts


@pytest.fixture
def passes(monkeypatch):
    """Each pass's kind, and how many tokens it computed, padding and idle rows included."""
    seen, run = [], Runner.run

    def noting(runner, store, plan):
        result = run(runner, store, plan)
        seen.append((plan.kind, (result.step.batch.size if result.step else len(plan.rows)) * plan.width))
        return result

    monkeypatch.setattr(Runner, "run", noting)
    return seen


@pytest.mark.parametrize("name", [*STATE_KINDS, "qwen3_next", "jamba", "lfm2", "falcon_alibi"])
def test_rows_join_and_leave_in_any_slots(name):
    model, stock = pair(name)
    runner, chance = runtime_of(model).runner(model), random.Random(0)
    scheduler, rows = Scheduler(runner, runner.pool.take(5, 64)), []
    while len(rows) < 14 or scheduler.rows:
        free = sorted(set(range(5)) - {row.slot for row in scheduler.rows})
        if free and len(rows) < 14 and chance.random() < 0.4:
            prompt = chance.choices(range(3, 90), k=chance.randint(1, 20))
            rows.append(Row(chance.choice(free), prompt, budget=chance.randint(1, 15)))
            scheduler.store.clear(rows[-1].slot)
            scheduler.add(rows[-1])
        elif scheduler.rows:
            scheduler.step()
    for row in rows:
        expected = expected_logits(stock, torch.tensor([row.tokens]), torch.ones(1, row.start))
        assert row.tokens[row.start :] == expected[0].argmax(-1).tolist()


@pytest.mark.parametrize("name", ["nemotron_h_experts", "gemma3_text", "qwen3_next", "lfm2"])
def test_a_ragged_prefill_projects_no_padding(name, monkeypatch):
    model, stock = pair(name)
    batch = prompts(500, *[10] * 15, 37, 41, 3, 1)
    tokens, linear = Counter(), projection.linear

    def counting(*, x, weights, **others):
        tokens[weights[0].matrix.data_ptr()] += x.shape[0] * x.shape[1]
        return linear(x=x, weights=weights, **others)

    monkeypatch.setattr(projection, "linear", counting)
    assert_matches_oracle(generate(model, batch, 1, output_logits=True), stock, batch["attention_mask"])
    assert set(tokens.values()) == {int(batch["attention_mask"].sum()), 20}  # the layers, and the head


@pytest.mark.parametrize("singles", [0, 2])
@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_next", "mamba", "lfm2"])
def test_packed_prompts_take_one_launch_for_each_mixer_and_give_what_padded_ones_do(name, singles, monkeypatch):
    model, _ = pair(name)
    runner = runtime_of(model).runner(model)

    def prefill(counts):
        rows = [Row(slot, [3 + (slot + 7 * at) % 50 for at in range(count)]) for slot, count in enumerate(counts)]
        store = Store(runner.layout, len(rows), 128)
        for tensor in tree_leaves(store.layers):  # unfilled keys may hold anything
            tensor.zero_()
        launches = Counter()

        def count(op, arguments, mutated):
            launches[op.__name__] += bool(mutated)
            return op(**arguments)

        with plain_modes(runner.layout.device), observing(count):
            hidden = runner.run(store, Plan("prefill", rows, [row.tokens for row in rows])).hidden
        return +launches, torch.cat(hidden), store.layers

    counts = [70, 33, 9, 4, 3, 2, 2] + [1] * singles
    once = prefill([5])[0]
    launches, *packed = prefill(counts)
    assert once and launches == (once + once if singles else once)
    monkeypatch.setattr(runner, "hooked", True)  # which keeps a pass padded
    torch.testing.assert_close(packed, list(prefill(counts)[1:]), rtol=1e-4, atol=1e-4)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 256))
def test_a_chunk_is_shared_equally(unread, room):
    shares = fair_shares(dict(enumerate(unread)), room)
    counts = list(shares.values())
    assert sorted(shares) == list(range(len(shares))) and min(counts) >= 1 and sum(counts) <= room
    assert all(share == min(unread[row], counts[0]) for row, share in shares.items())
    assert len(shares) == len(unread) or sum(counts) > room - 32


def test_finished_rows_cost_nothing(passes):
    model, _ = pair("nemotron_h")
    batch = prompts(*[3] * 16)
    together = generate(model, batch, 6, pad_token_id=0, eos_token_id=1, min_new_tokens=6).sequences
    passes.clear()

    def all_but_one(ids, scores):
        return torch.arange(16) != 11

    settings = {"pad_token_id": 0, "eos_token_id": 1, "min_new_tokens": 6, "stopping_criteria": [all_but_one]}
    assert model.generate(**batch, max_new_tokens=6, **settings)[11].equal(together[11])
    assert [tokens for kind, tokens in passes if kind == "step"] == [1] * 5


def test_an_unchanged_plan_uploads_nothing(monkeypatch):
    loads, load = [], Batch._load_sampling
    monkeypatch.setattr(Batch, "_load_sampling", lambda *arguments: (loads.append(1), load(*arguments)))
    generate(pair("llama")[0], prompts(4, 7), 20, do_sample=True, repetition_penalty=1.3)
    assert len(loads) == 1


def test_a_row_that_stopped_on_the_device_can_be_fed_again():
    model, stock = pair("nemotron_h")
    batch = prompts(6)
    text = generate(model, batch, 4).sequences
    cache = cache_of(
        generate(model, batch, 9, eos_token_id=int(text[0, -1]), min_new_tokens=3, past_key_values=fastdecode.Cache())
    )
    logits = model(text[:, -1:], past_key_values=cache).logits
    torch.testing.assert_close(logits[:, 0], stock(text).logits[:, -1].to(logits), rtol=0, atol=1e-3)
    assert cache.lengths == [10]


@pytest.mark.parametrize("other", [{"prompt_lookup_num_tokens": 4}, {"output_scores": True}, {"eos_token_id": None}])
def test_a_seeded_row_depends_on_neither_drafts_nor_its_neighbours(other):
    model, _ = pair("nemotron_h")
    batch, settings = prompts(5, 9, 7), {"do_sample": True, "top_k": 3, "eos_token_id": [5, 6, 7, 8], "pad_token_id": 0}
    torch.manual_seed(0)
    plain = generate(model, batch, 90, **settings).sequences[:, 9:]
    torch.manual_seed(0)
    changed = generate(model, batch, 90, **settings | other).sequences[:, 9 : 9 + plain.shape[1]]
    stopped = torch.isin(plain, torch.tensor(settings["eos_token_id"])).long()
    real = stopped.cumsum(1) - stopped == 0
    assert changed[real].equal(plain[real]) and not real.all()
    assert fastdecode.explain(model).fallbacks == {}


def test_a_criterion_that_ends_a_text_just_past_longropes_length_leaves_its_state_whole():
    model, stock = pair("llama_longrope")
    limit = runtime_of(model).runner(model).decoder.positions.limit
    cache, batch = fastdecode.Cache(), prompts(limit - 2)
    criteria = StoppingCriteriaList([MaxTimeCriteria(1e9)])
    with mock.patch.object(MaxTimeCriteria, "__call__", lambda _, ids, scores: torch.tensor([ids.shape[1] > limit])):
        text = generate(model, batch, 9, past_key_values=cache, stopping_criteria=criteria).sequences
    assert cache.lengths == [limit]
    expected = stock(text[:, :limit], use_cache=True).past_key_values.layers[0].values
    torch.testing.assert_close(cache.layers[0].values, expected.float(), rtol=0, atol=1e-3)


def test_another_threads_compilation_changes_no_result(monkeypatch):
    """torch's `is_compiling` is one flag for the whole process."""
    model, stock = pair("nemotron_h")
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)
    batch = prompts(9, 4, 7)
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert_matches_oracle(generate(model, batch, 3, output_logits=True), stock, batch["attention_mask"])
    assert_matches_oracle(generate(model, batch, 3, output_logits=True), stock, batch["attention_mask"])


def test_a_packed_prefill_reuses_its_buffers_from_layer_to_layer(monkeypatch):
    sizes, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: (sizes.append(tape.nbytes), replay(tape))[1])
    for layers in (3, 9):
        generate(pair("llama", {"num_hidden_layers": layers}, backend="native")[0], prompts(30, 20, 3), 1)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize("shown", [{}, {"output_hidden_states": True, "output_ssm_states": True}])
def test_a_forward_of_nothing_but_padding_changes_no_state(columns, shown):
    model, stock = pair("nemotron_h")
    ids, cache = prompts(5, 5)["input_ids"], fastdecode.Cache()
    model(ids[:, :4], past_key_values=cache)
    mask = torch.tensor([[1] * 4 + [0] * columns + [1]] * 2)
    output = model(ids[:, :columns], attention_mask=mask[:, :-1], past_key_values=cache, **shown)
    assert output.logits.shape[:2] == (2, columns) and cache.lengths == [4, 4]
    assert all(each.shape[:2] == (2, columns) for each in output.hidden_states or ())
    assert all(each.shape[:2] == (2, columns) and not each.any() for each in output.get("ssm_states", {}).values())
    logits = model(ids[:, 4:], attention_mask=mask, past_key_values=cache).logits
    torch.testing.assert_close(logits[:, 0], stock(ids).logits[:, -1].to(logits), rtol=0, atol=1e-3)
