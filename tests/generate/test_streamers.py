"""The host runs ahead of a streamer of the user's own, and the results are still stock's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

import fastdecode
from fastdecode.engine.runner import Runner
from tests.generate.test_callbacks import EXACT_DT, Streamer, at_call, negate
from tests.models import STATE_KINDS, assert_matches_oracle, cache_of, generate, next_turn, pair, prompts


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Queues steps on the CPU as on a GPU, and yields a list that grows with each."""
    started = []
    run = Runner.run_loaded
    monkeypatch.setattr("fastdecode.engine.runner.QUEUES_STEPS", ["cpu"])
    monkeypatch.setattr(Runner, "run_loaded", lambda *arguments: (started.append(1), run(*arguments))[1])
    return started


class Counter:
    """Does with the tokens what streamers do, and notes how many steps had begun."""

    def __init__(self, steps):
        self.steps = steps
        self.begun = []
        self.tokens = []

    def put(self, tokens):
        self.tokens += torch.cat([tokens.flatten().cpu()]).tolist()
        self.begun.append(len(self.steps))

    def end(self):
        pass


@pytest.mark.parametrize("name", STATE_KINDS)
def test_the_next_step_is_queued_before_a_streamer_gets_a_token(name, steps):
    model, stock = pair(name)
    streamer = Counter(steps)
    output = generate(model, prompts(5), 6, streamer=streamer)
    assert streamer.begun == [0, 0, 2, 3, 4, 5, 5]
    assert streamer.tokens == output.sequences[0].tolist()
    assert_matches_oracle(output, stock, torch.ones(1, 5))


@pytest.mark.parametrize("cause", ["our-cache", "stock-cache", "large-state"])
def test_the_host_waits_where_a_step_would_show_or_be_slow_to_undo(cause, steps, monkeypatch):
    model, _ = pair("nemotron_h")
    cache = {"our-cache": fastdecode.Cache(), "stock-cache": DynamicCache()}.get(cause)
    if cache is None:
        monkeypatch.setattr("fastdecode.hf.generation.ahead.MAX_COPIED_BYTES", 64)
    streamer = Counter(steps)
    generate(model, prompts(5), 5, streamer=streamer, past_key_values=cache)
    assert streamer.begun == [0, 0, 1, 2, 3, 4]


def on_a_thread(action):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.no_grad()(action)).result()


def changes(model):
    embedding = model.get_input_embeddings().weight
    alias = embedding.data
    return {
        "counted": lambda: embedding.neg_(),
        "thread": lambda: on_a_thread(lambda: embedding.neg_()),
        "data": lambda: embedding.data.neg_(),
        "alias": lambda: torch.neg(alias.clone(), out=alias),
        "rebound": lambda: setattr(embedding, "data", -embedding.data),
        "hook": lambda: model.base_model.layers[0].register_forward_hook(negate),
        "falls-back": lambda: model.register_forward_hook(lambda *_: None),
        "calls-the-model": lambda: model.generate(**prompts(3), max_new_tokens=2),
    }


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize(
    "change", ["counted", "thread", "data", "alias", "rebound", "hook", "falls-back", "calls-the-model"]
)
@pytest.mark.parametrize("at", [2, 5])
@pytest.mark.filterwarnings("ignore:fastdecode. falling back")
def test_a_streamers_change_acts_from_the_next_token(name, change, at):
    def run(model):
        streamer = Streamer(at_call(at, changes(model)[change]))
        output = generate(model, prompts(9), 8, streamer=streamer, output_scores=True, repetition_penalty=1.3)
        return output.sequences, output.scores

    torch.testing.assert_close(*map(run, pair(name, EXACT_DT, strict=change != "falls-back")), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", STATE_KINDS)
@pytest.mark.parametrize("at", range(2, 8))
@pytest.mark.parametrize("compile", [False, True])
def test_an_undone_step_changes_no_seeded_text_whenever_rows_finish(name, at, compile, traced):
    model, _ = pair(name, compile=compile)

    @torch.inference_mode()
    def text(**settings):
        torch.manual_seed(1)
        return model.generate(**prompts(9, 4, 6), max_new_tokens=9, do_sample=True, **settings)

    ends = {"eos_token_id": int(text()[1, 12])}
    streamer = Streamer(at_call(at, model.lm_head.weight.sum))
    assert text(streamer=streamer, **ends).equal(text(**ends))


def test_the_returned_cache_ends_at_the_last_token_and_an_error_leaves_the_model_usable():
    model, stock = pair("nemotron_h")
    with pytest.raises(ZeroDivisionError):
        generate(model, prompts(5), streamer=Streamer(at_call(4, lambda: 1 / 0)))
    eos = int(generate(stock, prompts(5), 4).sequences[0, -1])
    output = generate(model, prompts(5), eos_token_id=eos, streamer=Streamer(int))
    turn = next_turn(output.sequences, torch.ones(1, 5), 2)
    later = generate(model, turn, 2, past_key_values=cache_of(output), output_logits=True)
    assert_matches_oracle(later, stock, turn["attention_mask"])
