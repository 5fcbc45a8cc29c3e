"""Drafts change how soon the text comes, and nothing else."""

import copy
import random

import pytest
import torch

import fastdecode
from fastdecode.engine.drafters.lookup import Lookup
from fastdecode.engine.drafters.pace import Pace
from fastdecode.engine.row import Row
from fastdecode.engine.runner import Runner
from fastdecode.hf import drafts
from tests.generate.test_features import Collector, PreferEven, StopAfterMultipleOfFive
from tests.models import (
    DYNAMIC_ROPE,
    EVERY_FAMILY,
    STATE_KINDS,
    assert_matches_oracle,
    build,
    cache_of,
    expected_logits,
    generate,
    next_turn,
    pair,
    prompts,
)
from tests.support import NATIVE, TRITON, slow, smollm2

LOOKUP = {"prompt_lookup_num_tokens": 7}


@pytest.fixture
def foresee(monkeypatch):
    """Makes each draft the given continuation, of a random length, and spoilt at random places."""

    class Drafter(Lookup):
        def __init__(self, pace, texts, spoilt):
            super().__init__(pace, 7)
            self.texts, self.spoilt, self.random = texts, spoilt, random.Random(0)

        def propose(self, rows, size):
            later = [self.texts[row.slot][len(row.tokens) - row.start :][: row.budget - 1] for row in rows]
            true = [text[: self.random.randint(1, 7)] for text in later]
            return [[token ^ (self.random.random() < self.spoilt) for token in draft] for draft in true]

    def foresee(texts, spoilt=0.2):
        monkeypatch.setattr(drafts, "Lookup", lambda pace, _: Drafter(pace, texts.clamp(max=99).tolist(), spoilt))

    return foresee


def assert_goes_on(model, stock, output, mask):
    batch = next_turn(output.sequences, mask, *[2] * len(mask))
    later = generate(model, batch, 2, past_key_values=cache_of(output), output_logits=True)
    assert_matches_oracle(later, stock, batch["attention_mask"])


@pytest.mark.parametrize(
    ("name", "backend"),
    [pytest.param(name, "native", marks=NATIVE.marks) for name in [*EVERY_FAMILY, "falcon_h1_gate_last"]]
    + [(name, "reference") for name in ("nemotron_h", "mistral", "qwen3_next", "lfm2", "mamba")]
    + [pytest.param(name, "triton", marks=[*TRITON.marks, pytest.mark.slow]) for name in ("nemotron_h", "gemma3_text")],
)
def test_rejected_tokens_leave_no_trace(name, backend, foresee):
    model, stock = pair(name, backend=backend)
    batch, steps = prompts(9, 2), 6 if backend == "triton" else 24
    plain = generate(model, batch, steps).sequences
    foresee(plain[:, 9:], spoilt=0.45 if backend == "triton" else 0.2)  # a short text needs more, to have any
    for output_logits in (False, True):
        output = generate(model, batch, steps, output_logits=output_logits, **LOOKUP)
        assert output.sequences.equal(plain)
        assert_matches_oracle(output, stock, batch["attention_mask"])
        assert_goes_on(model, stock, output, batch["attention_mask"])
    assert 0 < fastdecode.explain(model).acceptance < 1


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("case", ["eos", "min_new_tokens", "criterion", "processor"])
def test_a_row_ends_inside_an_accepted_run(name, case, foresee):
    model, _ = pair(name)
    batch = prompts(7, 4, 5)
    free = generate(model, batch, 20).sequences[:, 7:]
    settings = {
        "eos_token_id": [int(free[0, 3]), int(free[1, 10])],
        **({"min_new_tokens": 6} if case == "min_new_tokens" else {}),
        **({"stopping_criteria": [StopAfterMultipleOfFive()]} if case == "criterion" else {}),
        **({"logits_processor": [PreferEven()]} if case == "processor" else {}),
    }
    streamers = Collector(), Collector()
    plain = generate(model, batch, 20, streamer=streamers[0], past_key_values=fastdecode.Cache(), **settings)
    foresee(torch.cat([plain.sequences[:, 7:], free], dim=1) if case != "eos" else free, spoilt=0)
    output = generate(model, batch, 20, streamer=streamers[1], past_key_values=fastdecode.Cache(), **settings, **LOOKUP)
    assert output.sequences.equal(plain.sequences)
    assert streamers[0].seen == streamers[1].seen
    assert cache_of(output).lengths == cache_of(plain).lengths
    turn = next_turn(plain.sequences, batch["attention_mask"], 2, 2, 2)
    later = [generate(model, turn, 1, past_key_values=cache_of(each), output_logits=True) for each in (plain, output)]
    torch.testing.assert_close(later[0].logits, later[1].logits, rtol=0, atol=1e-4)


def test_rows_accept_their_own_numbers_of_tokens(foresee, monkeypatch):
    model, _ = pair("nemotron_h")
    plain = generate(model, prompts(5, 6), 30).sequences[:, 6:]
    foresee(torch.stack([plain[0], plain[1] ^ 1]), spoilt=0)
    kept, commit = [], Runner._commit
    monkeypatch.setattr(Runner, "_commit", lambda *a: (kept.append(a[2].counts.tolist()), commit(*a)))
    generate(model, prompts(5, 6), 30, **LOOKUP)
    assert kept[0][0] > 1 and kept[0][1] == 1


@pytest.mark.parametrize("name", [*STATE_KINDS, "qwen3_next", "jamba"])
def test_an_assistant_that_is_a_copy_is_always_right(name):
    """Which it can be only if its own state is put back exactly after each draft."""
    model, stock = pair(name)
    batch = prompts(9, 3)
    output = generate(model, batch, 30, assistant_model=stock)
    assert_matches_oracle(output, stock, batch["attention_mask"])
    assert fastdecode.explain(model).acceptance == 1
    assert "not patched" in fastdecode.explain(stock)


@pytest.mark.parametrize("output_logits", [False, True])
def test_a_poor_assistant_of_another_family_is_soon_asked_less(output_logits):
    model, stock = pair("nemotron_h")
    output = generate(model, prompts(9), 100, assistant_model=build("mistral"), output_logits=output_logits)
    assert_matches_oracle(output, stock, prompts(9)["attention_mask"])
    assert 0 < model._fastdecode.report.drafted_tokens < 40
    assert "acceptance rate" in fastdecode.explain(model)


def test_lookup_finds_a_loop_and_leaves_noise_alone():
    noise = random.Random(0).choices(range(50), k=300)
    model, _ = pair("llama")
    drafter, row = Lookup(Pace(model._fastdecode.runner(model)), 7), Row(0, noise[:100], start=100, budget=100)
    proposals = [(row.tokens.append(token), drafter.propose([row], 1)[0])[1] for token in noise[100:]]
    assert sum(map(bool, proposals)) < 10
    row.tokens += noise[10:40]
    assert drafter.propose([row], 1) == [noise[40:47]]
    row.budget = 4
    assert drafter.propose([row], 1) == [noise[40:43]]


def test_sampling_has_the_models_own_distribution(foresee):
    model, stock = pair("nemotron_h")
    rows, batch = 3000, prompts(5)
    likeliest = generate(model, batch, 3).sequences
    foresee(likeliest[:, 5:].expand(rows, -1), spoilt=0)
    settings = {"do_sample": True, "top_k": 3, "num_return_sequences": rows, **LOOKUP}
    texts, counts = generate(model, batch, 3, **settings).sequences.unique(dim=0, return_counts=True)
    logits = expected_logits(stock, texts, torch.ones(len(texts), 5))
    logits = logits.where(logits >= logits.topk(3).values[..., -1:], -torch.inf)
    expected = rows * logits.softmax(-1).gather(2, texts[:, 5:, None]).prod(1)[:, 0]
    assert ((counts - expected) ** 2 / expected).sum() < 60  # χ² with 26 degrees of freedom, at 0.02%
    assert 0.1 < fastdecode.explain(model).acceptance < 0.9


def test_a_seeded_call_repeats_and_an_abort_loses_nothing():
    model, stock = pair("mistral")
    batch = {"input_ids": prompts(4)["input_ids"].repeat(1, 5), "attention_mask": torch.ones(1, 20, dtype=torch.long)}
    outputs = [
        (torch.manual_seed(1), generate(model, batch, 12, do_sample=True, top_k=2, assistant_model=stock))[1]
        for _ in range(2)
    ]
    assert outputs[0].sequences.equal(outputs[1].sequences)

    class Abort(Collector):
        def put(self, value):
            super().put(value)
            if len(self.seen) > 4:
                raise InterruptedError

    turn = next_turn(outputs[0].sequences, batch["attention_mask"], 2)
    with pytest.raises(InterruptedError):
        generate(model, turn, 20, past_key_values=cache_of(outputs[0]), streamer=Abort(), assistant_model=stock)
    assert_goes_on(model, stock, outputs[0], batch["attention_mask"])


@pytest.mark.parametrize("name", [slow("nemotron_h")])
def test_the_verifying_step_compiles(name, foresee):
    model, stock = pair(name, {"hybrid_override_pattern": "M*"}, compile=True)
    plain = generate(model, prompts(9), 5)
    foresee(plain.sequences[:, 9:], spoilt=0)
    output = generate(model, prompts(9), 5, **LOOKUP)
    assert_matches_oracle(output, stock, prompts(9)["attention_mask"])
    assert "tokens: torch.compile" in fastdecode.explain(model)


def test_what_cannot_be_drafted_says_so():
    model, stock = pair("llama", DYNAMIC_ROPE)
    with pytest.warns(UserWarning, match=r"without drafts.*RoPE"):
        assert generate(model, prompts(9), **LOOKUP).sequences.equal(
            generate(copy.deepcopy(stock), prompts(9)).sequences
        )
    with pytest.raises(RuntimeError, match=r"assistant_model can't be served.*float64"):
        generate(model, prompts(3), assistant_model=stock.double())
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens must be a positive integer"):
        generate(model, prompts(3), prompt_lookup_num_tokens=-1)


@pytest.mark.download
def test_a_trained_model_copies_and_stops_at_a_string():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm2())
    model = fastdecode.patch(AutoModelForCausalLM.from_pretrained(smollm2()), strict=True)
    line = "The old lighthouse keeper climbed the winding stairs every evening at dusk.\n"
    inputs = tokenizer(2 * line + "The old", return_tensors="pt")
    output = generate(model, inputs, 30, stop_strings=["winding"], tokenizer=tokenizer, **LOOKUP)
    assert tokenizer.decode(output.sequences[0]) == 2 * line + "The old lighthouse keeper climbed the winding"
    assert cache_of(output).get_seq_length() == output.sequences.shape[1] - 1
    assert fastdecode.explain(model).acceptance > 0


@pytest.mark.parametrize("source", ["lookup", "assistant"])
def test_a_streamer_gets_a_row_of_tokens_as_in_stocks_loop_for_drafts(source):
    models = pair("llama")
    settings = LOOKUP if source == "lookup" else {"assistant_model": build("llama")}
    texts = []
    for model in models:
        streamer = Collector()
        model.generate(**prompts(6), max_new_tokens=8, do_sample=False, streamer=streamer, **settings)
        texts.append([token for (row,) in streamer.seen[:-1] for token in row])
    assert texts[0] == texts[1]
