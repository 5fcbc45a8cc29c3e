"""Layers that FP8 would distort keep the model's dtype."""

from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from fastdecode.cache.layout import Dtypes
from fastdecode.engine.graphs import kernelcheck
from fastdecode.engine.graphs.shape import Shape
from fastdecode.hf.batching import fp8
from fastdecode.hf.runtime import runtime_of
from tests.generate.test_batching import texts
from tests.generate.test_smaller_state import BYTES, FP8, config, error, generate
from tests.models import pair
from tests.support import TRITON


def large_keys(attention):
    """Qwen2's outliers: a bias in the channels that rotate most slowly, which softmax nearly cancels."""
    attention.k_proj.bias.view(-1, attention.head_dim // 2)[:, -1] = 208


def values_times(factor):
    def change(attention):
        for each in attention.v_proj.parameters():
            each *= factor
        attention.o_proj.weight /= factor

    return change


class RoundingCache(DynamicCache):
    def update(self, keys, values, *rest, **options):
        return super().update(keys.to(FP8).float(), values.to(FP8).float(), *rest, **options)


def spared(model):
    layout = model.init_continuous_batching(None, config(**BYTES)).batcher.scheduler.store.layout
    assert layout.dtypes.kv == FP8
    return layout.dtypes.spared


@pytest.mark.parametrize("change", [large_keys, values_times(1e4), values_times(1e-4)], ids=["keys", "huge", "tiny"])
def test_a_layer_that_fp8_would_distort_is_spared(change, caplog):
    model, stock = pair("qwen2")
    with torch.no_grad():
        for each in (model, stock):
            change(each.model.layers[0].self_attn)

    def worst():
        return max(error(output, stock) for output in generate(model, texts(30, 9), BYTES, 12, top_logprobs=0))

    assert spared(model) == (0,)
    assert "in layers [0]" in caplog.text
    with_trial = worst()
    with mock.patch.object(fp8, "unfit_layers", return_value=()):
        assert with_trial < 0.05 < 0.5 < worst()


@pytest.mark.parametrize("name", ["gemma4_text", "gpt_oss", "falcon_alibi", "qwen3_next"])
def test_ordinary_layers_match_stock_with_a_rounding_cache(name):
    """These have borrowed keys, sinks, biases and gates."""
    model, stock = pair(name)
    assert spared(model) == ()
    for output in generate(model, texts(30, 9), BYTES, 12, top_logprobs=0):
        ids = torch.tensor([output.prompt_ids + output.generated_tokens])
        with torch.no_grad():
            logits = stock(ids, past_key_values=RoundingCache(config=stock.config)).logits[0, -13:-1]
        expected = logits.log_softmax(-1).gather(1, ids[0, -12:, None])[:, 0]
        torch.testing.assert_close(torch.tensor([own for own, _ in output.top_logprobs]), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend", [TRITON])
def test_the_kernels_are_checked_in_both_dtypes(backend):
    model, _ = pair("llama")
    decoder = runtime_of(model).runner(model).decoder
    shape = Shape(1, 1, capacity=32, page_size=16, dtypes=Dtypes(FP8, spared=(0,)))
    with torch.no_grad(), mock.patch.object(kernelcheck, "error_of", wraps=kernelcheck.error_of) as compared:
        kernelcheck.check_kernels(decoder, decoder.on(backend), shape, mock.MagicMock())
    assert {call.args[0].dtype for call in compared.call_args_list if call.args[0].dim() == 4} == {FP8, torch.float32}
