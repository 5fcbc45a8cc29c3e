"""Continuous batching through replayed graphs."""

import pytest
import torch

import fastdecode
from tests.generate.test_batching import assert_right, run, sizes, texts
from tests.gpu.devices import CPU, CUDA, SECOND_CUDA, another_stream, no_synchronising, pair_on
from tests.models import STATE_KINDS, with_foreign_head
from tests.rehearsal import batching


@pytest.mark.parametrize("name", [*STATE_KINDS, "nemotron_h_experts", "qwen3_5_text", "gemma3_text", "falcon_alibi"])
def test_uneven_requests_in_a_small_store(device, name):
    model, stock = pair_on(device, name)
    (shared,) = texts(17, seed=1)
    prompts = [*texts(9, 14, 1, 16), shared, shared, [*shared, 5]]
    run(model, stock, prompts, sizes(4, num_blocks=6), new=36, eos_token_id=[3, 4])
    assert fastdecode.explain(model).captures <= 2


def test_nothing_is_captured_after_warmup(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    faults = batching.answers(pair_on(device, "nemotron_h")[0], copies=1)["faults"]
    assert faults == ("" if device.type == "cuda" else "the backend is native, not triton")


def test_a_traced_step(device):
    model, stock = pair_on(device, "nemotron_h")
    run(with_foreign_head(model), stock, texts(20, 3, 9), sizes(2))


def test_sampling_gives_the_cpus_tokens(device):
    model, stock = pair_on(device, "llama")
    settings = {"max_new_tokens": 70, "do_sample": True, "top_k": 4, "repetition_penalty": 1.4, "seed": 3}
    ours, theirs = (
        each.generate_batch(texts(9, 14, 3), None, sizes(return_logprobs=True), **settings)
        for each in (model, fastdecode.patch(stock, strict=True))
    )
    for name, output in theirs.items():
        assert ours[name].generated_tokens == output.generated_tokens
        assert ours[name].logprobs == pytest.approx(output.logprobs, abs=1e-3)


def test_steady_steps_wait_for_nothing_but_their_tokens(device):
    """The steps cross pages, and run through more than one upload of random numbers."""
    model, _ = pair_on(device, "nemotron_h")
    manager = model.init_continuous_batching(None, sizes(2, num_blocks=16, return_logprobs=True))
    for prompt in texts(5, 9):
        own = {"max_new_tokens": 100, "temperature": 1.0}
        manager.batcher.add(*manager.new_requests(prompt, None, manager.generation_config, own))
    while not manager.batcher.scheduler.queued:
        manager.batcher.step()
    with no_synchronising(device):
        for _ in range(80):
            manager.batcher.step()
            assert manager.batcher.scheduler.queued


@pytest.mark.parametrize("device", [CPU, CUDA, SECOND_CUDA], indirect=True)
def test_the_background_thread_sees_weights_written_on_another_stream(device):
    model, stock = pair_on(device, "nemotron_h")
    with model.continuous_batching_context_manager(continuous_batching_config=sizes(num_blocks=8)) as manager:
        assert_right(manager.get_result(manager.add_request(*texts(20), max_new_tokens=9), timeout=120), stock)
        with manager.pause(), torch.no_grad(), another_stream(device):
            if device.type == "cuda":
                torch.cuda._sleep(1 << 30)  # cycles
            for each in (model, stock):
                each.lm_head.weight.neg_()
        assert_right(manager.get_result(manager.add_request(*texts(20), max_new_tokens=9), timeout=120), stock)
    if device.type == "cuda":
        assert torch.cuda.current_device() == 0
