"""Qwen4's sparse attention, on texts that are longer than the indexer's budget."""

import copy
from unittest import mock

import pytest
import torch

import fastdecode
from fastdecode import families
from fastdecode.blocks import sparse_attention
from fastdecode.blocks.base import Pass
from fastdecode.blocks.traffic import Traffic
from fastdecode.engine.graphs import kernelcheck
from fastdecode.engine.graphs.shape import Shape
from fastdecode.families import parts
from fastdecode.hf.runtime import runtime_of
from fastdecode.measure.bandwidth import step_bytes
from fastdecode.ops.registry import triton_kernels
from fastdecode.ops.rope import rope
from tests.generate import test_smaller_state
from tests.generate.test_batching import evicted, run, sizes, texts  # noqa: F401
from tests.generate.test_score import assert_scores, branching
from tests.generate.test_speculation import LOOKUP, assert_goes_on, foresee  # noqa: F401
from tests.models import (
    assert_matches_oracle,
    build,
    cache_of,
    expected_logits,
    generate,
    next_turn,
    pair,
    prompts,
    relative_error,
)
from tests.support import NATIVE, TRITON

NAME = "qwen4_exp_text"
SPARSE = {"indexer_budget": 9, "indexer_compress_ratio": 3}  # some groups lie in two pages
ONLY_SPARSE = SPARSE | {"layer_types": ["full_attention"] * 2, "ple_layer_ids": []}


def attention_of(model):
    return model.model.layers[1].self_attn


@pytest.mark.parametrize("backend", ["reference", NATIVE, TRITON])
def test_the_block_matches_the_stock_module_however_the_text_is_cut(backend):
    stock = build(NAME, **SPARSE)
    seen = []
    attention_of(stock).q_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    hook = attention_of(stock).register_forward_hook(lambda _, inputs, output: seen.append(output[0]))
    with torch.no_grad():
        stock(**prompts(44), use_cache=False)
    hook.remove()
    attention_of(stock).q_proj._forward_pre_hooks.clear()
    x, expected = seen
    block = parts.sparse_attention(None, attention_of(stock))
    state = {name: torch.full(spec.shape(1, 48), torch.nan) for name, spec in block.states().items()}
    for start, end in ((0, 19), (19, 20), (20, 21), (21, 26), (26, 44)):
        lengths = torch.tensor([start], dtype=torch.int32)
        rotation = rope(lengths, stock.model.rotary_emb.inv_freq[None], end - start, 1.0, backend, None)
        context = Pass(backend, torch.float32, torch.float32, lengths=lengths, rotations=(rotation,))
        assert relative_error(block(x[:, start:end], None, state, context), expected[:, start:end]) < 1e-4


@pytest.mark.parametrize("backend", ["reference", NATIVE])
@pytest.mark.parametrize("lengths", [(2,), (50,), (40, 1, 10)])
def test_rows_cross_the_budget_and_take_a_second_turn(backend, lengths):
    model, stock = pair(NAME, SPARSE, backend=backend)
    batch = prompts(*lengths)
    cache = fastdecode.Cache()
    output = generate(model, batch, 14, output_logits=True, past_key_values=cache)
    assert_matches_oracle(output, stock, batch["attention_mask"])
    turn = next_turn(output.sequences, batch["attention_mask"], *(20, 2, 7)[: len(lengths)])
    later = generate(model, turn, 4, output_logits=True, past_key_values=cache)
    assert_matches_oracle(later, stock, turn["attention_mask"])
    dense = expected_logits(build(NAME, **SPARSE | {"indexer_budget": 300}), output.sequences, batch["attention_mask"])
    assert relative_error(torch.stack(output.logits, 1), dense) > 0.01


def test_one_captured_step_serves_both_sides_of_the_budget():
    model, stock = pair(NAME, SPARSE)
    generate(model, prompts(2), 3)
    captures = fastdecode.explain(model).captures
    batch = prompts(60)
    assert_matches_oracle(generate(model, batch, 5, output_logits=True), stock, batch["attention_mask"])
    assert fastdecode.explain(model).captures == captures > 0


@pytest.mark.parametrize("overrides", [SPARSE, ONLY_SPARSE], ids=["hybrid", "only sparse"])
def test_batching_shares_and_evicts_pages_that_end_inside_a_group(overrides, evicted):  # noqa: F811
    (shared,) = texts(35, seed=1)
    requests = [*texts(9, 24, 3), shared, shared, [*shared, 5], [*shared[:17], 6]]
    run(*pair(NAME, overrides), requests, sizes(4, num_blocks=7), new=30)
    assert evicted


def test_rejected_drafts_leave_no_group_behind(foresee):  # noqa: F811
    model, stock = pair(NAME, SPARSE)
    batch = prompts(20, 4)
    plain = generate(model, batch, 30).sequences
    foresee(plain[:, 20:])
    output = generate(model, batch, 30, output_logits=True, **LOOKUP)
    assert output.sequences.equal(plain)
    assert_matches_oracle(output, stock, batch["attention_mask"])
    assert_goes_on(model, stock, output, batch["attention_mask"])
    assert 0 < fastdecode.explain(model).acceptance < 1


@pytest.mark.parametrize("kept", [21, 22, 23])
def test_cropping_reopens_a_finished_group(kept):
    model, stock = pair(NAME, ONLY_SPARSE)
    cache = fastdecode.Cache()
    text = generate(model, prompts(28), 3, past_key_values=cache).sequences
    cache.crop(kept - cache.get_seq_length())
    turn = next_turn(text[:, :kept], torch.ones_like(text[:, :kept]), 2)
    output = generate(model, turn, 6, output_logits=True, past_key_values=cache)
    assert_matches_oracle(output, stock, turn["attention_mask"])


@pytest.mark.parametrize(("length", "chooses"), [(20, False), (21, True)])
def test_a_prompt_within_the_budget_chooses_nothing(length, chooses):
    model, stock = pair(NAME, SPARSE | {"indexer_budget": 18})
    batch = prompts(length, 17)
    with mock.patch.object(sparse_attention, "choose_groups", wraps=sparse_attention.choose_groups) as choose:
        assert_matches_oracle(generate(model, batch, 2, output_logits=True), stock, batch["attention_mask"])
    assert any(call.kwargs["x"].shape[1] > 1 for call in choose.call_args_list) == chooses


def test_score_past_the_budget():
    assert_scores(*pair(NAME, SPARSE), branching())


def test_a_returned_cache_goes_on_past_the_budget():
    model, stock = pair(NAME, SPARSE)
    batch = prompts(25, 14)
    output = generate(model, batch, 4)
    cache = cache_of(output)
    turn = next_turn(output.sequences, batch["attention_mask"], 2, 2)
    for each in [model] if isinstance(cache, fastdecode.Cache) else [model, stock]:
        later = generate(each, turn, 5, output_logits=True, past_key_values=copy.deepcopy(cache))
        assert_matches_oracle(later, stock, turn["attention_mask"])


def test_fp8_spares_the_indexer():
    model, stock = pair(NAME, {"indexer_budget": 30, "indexer_compress_ratio": 3})
    outputs = test_smaller_state.generate(model, texts(40, 3), test_smaller_state.BYTES, 8, top_logprobs=0)
    assert max(test_smaller_state.error(output, stock) for output in outputs) < 0.3
    manager = model.init_continuous_batching(None, test_smaller_state.config(**test_smaller_state.BYTES))
    layer = manager.batcher.scheduler.store.layers[1]
    assert {name for name, tensor in layer.items() if tensor.dtype != torch.float32} == {"keys", "values"}


@pytest.mark.parametrize("name", ["indexer.index_qk_proj", "q_norm", "k_norm"])
def test_hooks_inside_sparse_attention_take_effect(name):
    model, stock = pair(NAME, SPARSE)
    for each in (model, stock):
        attention_of(each).get_submodule(name).register_forward_hook(lambda _, inputs, output: output.flip(-1))
    batch = prompts(22, 13)
    assert_matches_oracle(generate(model, batch, 3, output_logits=True), stock, batch["attention_mask"])


@pytest.mark.parametrize("name", ["indexer", "indexer.q_layernorm", "indexer.k_layernorm"])
def test_a_hook_that_the_indexer_cannot_call_is_named(name):
    model, _ = pair(NAME, SPARSE)
    attention_of(model).get_submodule(name).register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=f"{name} has a forward hook"):
        generate(model, prompts(3))


@pytest.mark.parametrize("name", ["q_layernorm", "k_layernorm"])
def test_a_replaced_norm_of_the_indexer_is_named(name):
    model, _ = pair(NAME, SPARSE)
    indexer = attention_of(model).indexer
    setattr(indexer, name, torch.nn.Sequential(getattr(indexer, name), torch.nn.Tanh()))
    with pytest.raises(RuntimeError, match=name):
        generate(model, prompts(3))


def test_attention_maps_are_left_to_stock_code():
    with pytest.raises(RuntimeError, match="attention is sparse"):
        generate(pair(NAME, SPARSE)[0], prompts(3), output_attentions=True)


@pytest.mark.parametrize(("context", "keys", "groups"), [(11, 11, 0), (12, 9, 4), (3001, 10, 1000)])
def test_a_step_counts_only_the_keys_that_it_reads(context, keys, groups):
    model = build(NAME, **ONLY_SPARSE)
    config = model.config
    each_layer = 2 * keys * config.num_key_value_heads * config.head_dim + groups * config.indexer_head_dim
    assert step_bytes(model, 3, context) == Traffic(families.read(model)).nbytes(3) + 3 * 2 * 4 * each_layer


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("shape", [Shape(1, 1, capacity=64), Shape(1, 2, capacity=64, packed=True)])
def test_the_kernel_check_finds_a_wrong_choice_of_groups(backend, shape, monkeypatch):
    model, _ = pair(NAME, ONLY_SPARSE)
    decoder = runtime_of(model).runner(model).decoder

    @torch.no_grad()
    def check():
        kernelcheck.check_kernels(decoder, decoder.on(backend), shape, mock.MagicMock())

    check()
    right = triton_kernels("indexer").choose_groups
    monkeypatch.setattr(triton_kernels("indexer"), "choose_groups", lambda call: right(call) // 2)
    with pytest.raises(kernelcheck.Mismatch, match="choose_groups"):
        check()
