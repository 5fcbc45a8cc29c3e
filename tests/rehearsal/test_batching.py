"""The check of continuous batching can fail. For speed, its graphs hold native kernels here instead of Triton's."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from fastdecode.engine.batch import Batch
from fastdecode.hf.batching.batcher import Batcher
from fastdecode.native.tape import Tape
from tests.generate.test_batching import assert_right, sizes, texts
from tests.models import pair
from tests.rehearsal import batching
from tests.support import needs_native

pytestmark = needs_native


@pytest.fixture(autouse=True)
def graphs_of_native_kernels(monkeypatch):
    def record(function):
        tape = Tape()
        with tape.recording():
            return [tape.replay], function()

    monkeypatch.setattr("tests.rehearsal.graphs._record", record)


def faults(copies=1):
    model, _ = pair("nemotron_h", backend="native", compile=True)
    with batching.as_on_a_gpu():
        backend, *others = batching.answers(model, copies)["faults"].split("; ")
    assert backend == "the backend is native, not triton"
    return others


def test_the_workload_of_a_gpu_passes():
    assert faults(copies=5) == []


@pytest.mark.parametrize("frozen", ["page table", "random numbers"])
def test_an_input_that_is_frozen_at_capture_is_found(frozen, monkeypatch):
    placed = Batch.placed
    if frozen == "page table":
        monkeypatch.setattr(
            Batch, "placed", lambda batch, *rest: replace(placed(batch, *rest), pages=batch.pages.clone())
        )
    else:
        monkeypatch.setattr(Batch, "draw", lambda batch, fed: None)
    assert faults() == ["an answer differs from stock's"]


def test_a_capture_after_warmup_is_found(monkeypatch):
    monkeypatch.setattr(Batcher, "warm_up", lambda batcher: None)
    assert "a step was captured after warmup" in faults()


def with_a_queued_step(model):
    manager = model.init_continuous_batching(None, sizes(4))
    for prompt in texts(5, 9):
        (request,) = manager.new_requests(prompt, None, manager.generation_config, {"max_new_tokens": 12})
        manager.batcher.add(request)
    while not manager.batcher.scheduler.queued:
        manager.batcher.step()
    return manager


def finish(batcher):
    return [output for _ in iter(lambda: len(batcher), 0) for output in batcher.step()]


def test_warmup_leaves_a_queued_step_intact():
    model, stock = pair("nemotron_h", backend="native", compile=True)
    with batching.as_on_a_gpu():
        manager = with_a_queued_step(model)
        manager.warmup()
        first, second = finish(manager.batcher)
    assert_right(first, stock)
    assert_right(second, stock)


def test_a_queued_step_is_the_last_to_use_weights_that_have_moved(monkeypatch):
    monkeypatch.setattr("fastdecode.engine.runner.QUEUES_STEPS", ["cpu"])
    model, _ = pair("llama")
    batcher = with_a_queued_step(model).batcher
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    batcher.follow_model(may_be_edited=False)
    assert [output.generated_tokens[3:] for output in finish(batcher)] == [[0] * 9] * 2  # the third was queued
