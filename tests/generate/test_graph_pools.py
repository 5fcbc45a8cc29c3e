"""The life of a step's graph, under torch's real manager."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fastdecode
from fastdecode.engine import runner
from fastdecode.engine.graphs import pools
from fastdecode.engine.graphs.capture import RECORDING
from fastdecode.hf.batching.batcher import Batcher
from fastdecode.hf.runtime import runtime_of
from tests.generate.stub_graphs import Stream, stub_card
from tests.models import generate, pair, prompts, with_foreign_head


@pytest.fixture
def card():
    with stub_card() as card:
        yield card


def small_pair():
    return pair("llama", {"num_hidden_layers": 1}, compile=True)


def text(model, *lengths, **settings):
    return model.generate(**prompts(*lengths), max_new_tokens=5, **settings).tolist()


def drop_stores(model):
    runtime_of(model).runner(model).pool._idle.clear()


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def test_graphs_and_their_pool_go_with_their_store_while_another_model_lives(card):
    (kept, stock), (model, _) = small_pair(), small_pair()
    text(kept, 4)
    gc.disable()
    try:
        for _ in range(3):
            assert text(model, 4) == text(stock, 4)
            text(model, 4, do_sample=True)
            assert (len(card.steps()), len(card.pools())) == (3, 2)
            drop_stores(model)
            assert (len(card.steps()), len(card.pools())) == (1, 1)
    finally:
        gc.enable()
    assert text(kept, 4) == text(stock, 4)


def test_a_dropped_step_frees_its_graph_and_its_store_can_record_again(card):
    model, stock = small_pair()
    for _ in range(2):
        assert text(model, 4) == text(stock, 4) and len(card.steps()) == 1
        (captured,) = runtime_of(model).runner(model).capturer.stores.values()
        captured.steps.clear()
        assert not card.steps()


def test_a_traced_step_keeps_its_code_and_frees_its_graph(card):
    model, stock = small_pair()
    for _ in range(3):
        assert text(with_foreign_head(model), 4) == text(stock, 4) and len(card.steps()) == 1
        drop_stores(model)
        assert not card.steps()
    assert fastdecode.explain(model).compilations == 1
    fastdecode.unpatch(model)
    assert not card.pools()


def test_a_traced_step_with_experts_shows_its_choices_without_a_graph_even_when_its_code_is_warm(card):
    model, stock = pair("mixtral", {"num_hidden_layers": 1}, compile=True)
    for _ in range(2):
        assert text(with_foreign_head(model), 4) == text(stock, 4) and len(card.steps()) == 1
        drop_stores(model)


def test_no_graph_is_freed_during_a_recording(card):
    model, _ = small_pair()
    text(model, 4)
    with card.record(torch.cuda.CUDAGraph(), None, None):  # a user's, or the tuner's
        drop_stores(model)
        assert len(card.steps()) == 1
    text(model, 4)
    assert len(card.steps()) == 1


def test_any_thread_records_and_replays_and_keeps_its_own_managers(card):
    (model, stock), local = small_pair(), pools.import_trees().local

    def call(*lengths):
        before = dict(vars(local))
        found = text(model, *lengths)
        assert vars(local) == before and not before.get("tree_manager_containers")
        return found

    assert on_another_thread(call, 4) == call(4) == text(stock, 4)
    assert call(4, 2) == on_another_thread(call, 4, 2) == text(stock, 4, 2)
    assert len(card.steps()) == 2 and len({graph.stream for graph in card.graphs}) == 1


def test_a_replay_waits_only_for_another_stream_that_has_used_its_pool(card):
    model, _ = small_pair()
    first, second = Stream(), Stream()
    for stream, lengths in ((first, [4]), (second, [4, 2]), (first, [4]), (second, [4])):
        torch.cuda.set_stream(stream)
        text(model, *lengths)
    assert (first.waited_for, second.waited_for) == ([], [first])


def test_a_failed_recording_leaves_the_callers_stream_current(card, monkeypatch):
    def fail(*_):
        torch.cuda.set_stream(Stream())
        raise RuntimeError("the capture is spoilt")

    monkeypatch.setattr(pools.import_trees().CUDAGraphNode, "_record", fail)
    with pytest.raises(RuntimeError, match="spoilt"):
        generate(small_pair()[0], prompts(4), 2)
    assert torch.cuda.current_stream() is card.default_stream


def test_running_ahead_reuses_two_buffers_for_its_tokens(card, monkeypatch):
    monkeypatch.setattr(runner, "QUEUES_STEPS", ["cpu"])
    model, stock = small_pair()
    assert text(model, 4, 2) == text(stock, 4, 2)
    (captured,) = runtime_of(model).runner(model).capturer.stores.values()
    assert [len(batch._downloads) for batch in captured.batches.values()] == [2]


def test_a_manager_waits_for_the_device_only_while_nobody_records(monkeypatch):
    free = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: free.append(on_another_thread(RECORDING.acquire, False)))
    layout = mock.Mock(device=torch.device("cuda"), by_device=lambda: [layout])
    Batcher.wait_for_device(SimpleNamespace(_runner=SimpleNamespace(layout=layout)))
    assert free == [False]
