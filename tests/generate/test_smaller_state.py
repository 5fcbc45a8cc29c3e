"""`BatchingConfig`'s fp16 recurrent state and FP8 keys and values: close to the oracle, twice as many, kept apart."""

from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

import fastdecode
from fastdecode.cache.layout import Dtypes
from fastdecode.engine import runner
from fastdecode.engine.graphs import kernelcheck
from fastdecode.engine.graphs.capturer import Capturer
from fastdecode.engine.graphs.shape import Shape
from fastdecode.hf.batching import sizes
from fastdecode.hf.runtime import runtime_of
from tests.generate.test_batching import PAGE, assert_right, texts
from tests.models import oracle, pair
from tests.support import TRITON

FP8 = torch.float8_e4m3fn
HALF = {"mamba_ssm_cache_dtype": "float16"}
BYTES = {"kv_cache_dtype": "fp8"}
ROUNDED = Dtypes(FP8, torch.float16)


def config(**options):
    return fastdecode.BatchingConfig(**{PAGE: 16, "max_requests_per_batch": 3} | options)


def generate(model, prompts, options, new=6, **settings):
    results = model.generate_batch(
        prompts, continuous_batching_config=config(**options), max_new_tokens=new, **settings
    )
    return list(results.values())


def error(output, stock):
    """The largest difference of a new token's log-probability from the oracle's."""
    assert output.error is None
    new = torch.tensor(output.generated_tokens)
    expected = oracle(stock, torch.tensor(output.prompt_ids + output.generated_tokens[:-1]), len(new)).log_softmax(-1)
    actual = torch.tensor([own for own, _ in output.top_logprobs])
    return float((actual - expected.gather(1, new[:, None])[:, 0]).abs().max())


@pytest.mark.parametrize(
    ("name", "options", "rounded", "limit"),
    [
        ("nemotron_h", HALF, {"ssm": torch.float16}, 0.01),
        ("mamba", HALF | BYTES, {"ssm": torch.float16}, 0.01),
        ("qwen3_next", HALF, {"ssm": torch.float16}, 0.05),
        ("llama", HALF | BYTES, {"keys": FP8, "values": FP8}, 0.3),
        ("mistral", BYTES, {"keys": FP8, "values": FP8}, 0.3),
    ],
)
def test_only_the_named_state_is_rounded_and_answers_stay_close(name, options, rounded, limit):
    model, stock = pair(name, prefix_cache_bytes=1 << 24)
    start = texts(37, seed=1)[0]
    prompts = [start + end for end in texts(3, 9)] + texts(1, 20)
    for _ in range(2):  # the second time from snapshots
        outputs = generate(model, prompts, options, 20, top_logprobs=0, persistent_manager=True)
        assert max(error(output, stock) for output in outputs) < limit
    store = model.init_continuous_batching(None, config(**options)).batcher.scheduler.store
    found = {(name, tensor.dtype) for layer in store.layers for name, tensor in layer.items()}
    assert {each for each in found if each[1] != torch.float32} == set(rounded.items())


@pytest.mark.parametrize(("name", "options", "size"), [("mamba2", HALF, "slots"), ("llama", BYTES, "pages")])
def test_about_twice_as_much_fits(name, options, size, monkeypatch):
    monkeypatch.setattr(sizes, "free_bytes", lambda device: 1 << 24)
    model = pair(name, {"state_size": 512, "conv_kernel": 2} if name == "mamba2" else {})[0].bfloat16()
    usual, smaller = (
        model.init_continuous_batching(None, config(max_requests_per_batch=4096, **each)).batcher.sizes
        for each in ({}, options)
    )
    assert 1.8 < getattr(smaller, size) / getattr(usual, size) < 2.01


def test_snapshots_serve_only_stores_of_their_own_dtypes():
    model, _ = pair("nemotron_h", prefix_cache_bytes=1 << 24)
    prompts = texts(40)

    def reused(call):
        before = fastdecode.explain(model).reused_tokens
        call()
        return fastdecode.explain(model).reused_tokens - before

    calls = [lambda options=options: generate(model, prompts, options) for options in (HALF, BYTES, HALF | BYTES)]
    calls.insert(1, lambda: model.generate(torch.tensor(prompts), max_new_tokens=6))
    assert list(map(reused, calls)) == [0, 0, 0, 0]
    assert all(map(reused, calls))


def test_a_kept_manager_does_not_round_for_a_call_that_has_not_asked():
    model, stock = pair("llama")
    generate(model, texts(20), BYTES, persistent_manager=True)
    (output,) = model.generate_batch(texts(20), max_new_tokens=6, top_logprobs=0).values()
    assert error(output, stock) < 1e-4


@pytest.mark.parametrize(
    ("name", "packing", "settings"),
    [
        ("nemotron_h", None, {}),
        ("nemotron_h", None, {"do_sample": True}),
        ("nemotron_h", None, {"logit_bias": {5: 100}, "top_logprobs": 2}),
        ("nemotron_h", "int8", {}),
        ("nemotron_h", "int4", {}),
        ("mamba", None, {}),
        ("qwen3_next", None, {}),
    ],
)
def test_a_state_that_overflows_fails_its_request(name, packing, settings):
    model, _ = pair(name)
    for key, weight in model.named_parameters():
        if key.endswith("conv1d.weight"):
            weight.data *= 1e7 if name == "qwen3_next" else 1e4
    if packing:
        fastdecode.quantize(model, packing)
    assert generate(model, texts(9), {}, **settings)[0].error is None
    (output,) = generate(model, texts(9), HALF, 20, **settings)
    assert "overflowed float16" in output.error


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_request_that_overflows_fails_alone(runs_ahead, monkeypatch):
    monkeypatch.setattr(runner, "QUEUES_STEPS", ("cpu",) * runs_ahead)
    model, stock = pair("nemotron_h")
    manager = model.init_continuous_batching(GenerationConfig(max_new_tokens=9), config(**HALF))
    batcher = manager.batcher
    for prompt in texts(5, 6, 7, 8):
        batcher.add(*manager.new_requests(prompt, None, manager.generation_config, {}))
    outputs = [output for _ in range(3) for output in batcher.step()]
    state = next(layer["ssm"] for layer in batcher.scheduler.store.layers if "ssm" in layer)
    state[batcher.scheduler.rows[1].slot, 0, 0, 0] = torch.inf
    while len(batcher):
        outputs += batcher.step()
    failed, *others = outputs
    assert "overflowed" in failed.error and len(others) == 3
    for output in others:
        assert_right(output, stock)


def test_each_pass_asks_for_a_check_of_the_kernels_with_the_stores_dtypes():
    with mock.patch.object(Capturer, "checked", autospec=True, side_effect=Capturer.checked) as checked:
        generate(pair("nemotron_h")[0], texts(3), HALF | BYTES)
    shapes = [call.args[1] for call in checked.call_args_list]
    assert {(shape.tokens, shape.dtypes) for shape in shapes if 0 < shape.tokens <= 3} == {(1, ROUNDED), (3, ROUNDED)}


@pytest.mark.parametrize("backend", [TRITON])
def test_the_check_runs_the_kernels_on_state_of_those_dtypes(backend):
    model, _ = pair("nemotron_h")
    decoder = runtime_of(model).runner(model).decoder
    shape = Shape(1, 1, capacity=32, page_size=16, dtypes=ROUNDED)
    with torch.no_grad(), mock.patch.object(kernelcheck, "error_of", wraps=kernelcheck.error_of) as compared:
        kernelcheck.check_kernels(decoder, decoder.on(backend), shape, mock.MagicMock())
    assert {FP8, torch.float16} <= {call.args[0].dtype for call in compared.call_args_list}


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "fp8_e5m2"}, {"mamba_ssm_cache_dtype": torch.float16}])
def test_an_unknown_dtype_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be one of 'auto'"):
        generate(pair("llama")[0], texts(3), options)
