"""What is particular to latent attention: its cache, its two ways of reading a prompt, and `kv_b_proj`."""

import copy
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import fastdecode
from fastdecode import families
from fastdecode.blocks import latent
from fastdecode.engine import scheduler
from fastdecode.engine.graphs.kernelcheck import check_kernels
from fastdecode.engine.graphs.shape import Shape
from fastdecode.engine.report import Report
from fastdecode.errors import Unsupported
from fastdecode.quantization.tensor import PackedTensor
from tests.checkpoints.writers import write
from tests.generate import test_adapter_choice as choice
from tests.generate.test_batching import texts
from tests.models import (
    CONFIGS,
    assert_matches_oracle,
    build,
    cache_of,
    generate,
    next_turn,
    pair,
    prompts,
)
from tests.support import TRITON

BATCH = prompts(9, 4)


def assert_is_right(model, stock, batch=BATCH, **options):
    output = generate(model, batch, 3, output_logits=True, **options)
    assert_matches_oracle(output, stock, batch["attention_mask"])
    return output


def adapted():
    return choice.adapted(build("deepseek_v3"), ["kv_b_proj", "q_a_proj"], ["kv_b_proj", "q_b_proj"])


@pytest.fixture
def expansions(monkeypatch):
    """The calls of ordinary attention, in chunks that are large enough for two rows, and for four heads at a time."""
    monkeypatch.setitem(scheduler.CHUNK_TOKENS, "cpu", 600)
    monkeypatch.setattr(latent, "_MOST_EXPANDED", 4 * 13 * 300)
    with mock.patch.object(latent, "attention", wraps=latent.attention) as spy:
        yield spy


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v2", "minicpm3"])  # each pairing of channels
def test_the_cache_holds_stock_s_latents_and_goes_both_ways(name):
    model, stock = pair(name)
    batch = prompts(7, 7)
    first = assert_is_right(model, stock, batch, past_key_values=fastdecode.Cache())
    theirs = cache_of(generate(stock, batch, 3))
    for own, expected in zip(cache_of(first).layers, theirs.layers, strict=True):
        assert [each.shape for each in own.states.values()] == [(2, 1, 9, 18), (2, 1, 9, 6)]
        torch.testing.assert_close((own.keys, own.values), (expected.keys, expected.values), atol=1e-4, rtol=1e-4)
    turn = next_turn(first.sequences, batch["attention_mask"], 5, 2)
    assert_is_right(model, stock, turn, past_key_values=theirs)
    assert_is_right(stock, stock, turn, past_key_values=cache_of(generate(model, batch, 3)))


@pytest.mark.parametrize("settings", [{"cache_implementation": "static"}, {"past_key_values": DynamicCache()}])
def test_stock_s_other_caches(settings):
    assert_is_right(*pair("deepseek_v3"), **copy.deepcopy(settings))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("lengths", [(300, 300), (270, 20, 1), (880,)])
def test_long_rows_are_expanded_and_decoding_is_not(expansions, lengths, backend):
    model, stock = pair("glm4_moe_lite" if len(lengths) == 2 else "deepseek_v3", backend=backend)
    assert_is_right(model, stock, prompts(*lengths))
    sizes = [call.kwargs["q"].shape for call in expansions.call_args_list]
    assert all(size[1] >= latent.SHORTEST_EXPANDED for size in sizes)
    assert sum(size[1] * size[2] for size in sizes) == 2 * 6 * sum(each for each in lengths if each > 20)


def test_long_rows_in_pages_beside_rows_that_decode(expansions):
    choice.run(pair("deepseek_v3")[0], texts(5, 880, 17), [None] * 3, num_blocks=80)
    assert any(int(call.kwargs["lengths"]) for call in expansions.call_args_list)


def test_an_adapter_of_kv_b_proj(expansions):
    model = adapted()
    assert_is_right(model, choice.alone(model, None), prompts(260, 4))
    assert expansions.called


def test_each_row_chooses_its_adapter_of_kv_b_proj():
    choice.run(adapted(), texts(9, 270, 6, 3), ["b", choice.BASE, "a", "b"], num_blocks=80)


def test_dropout_or_a_hook_on_kv_b_proj_falls_back():
    model = choice.peft.get_peft_model(build("deepseek_v3"), choice.lora(["kv_b_proj"], lora_dropout=0.1))
    with pytest.raises(RuntimeError, match="adapter of kv_b_proj has dropout"):
        generate(fastdecode.patch(model, strict=True).train(), BATCH)
    model, _ = pair("deepseek_v3")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, y: 2 * y)
    with pytest.raises(RuntimeError, match="kv_b_proj is hooked"):
        generate(model, BATCH)


@pytest.mark.parametrize("name", ["axk1", "minicpm3"])
def test_hooks_on_the_modules_and_their_inner_norms(name):
    model, stock = pair(name)
    for each in (model, stock):
        layer = each.model.layers[1]
        for module in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm, layer.mlp):
            module.register_forward_hook(lambda module, args, y: y.tanh() + 0.1)
    assert_is_right(model, stock)


def test_fp8_leaves_the_latents_in_the_model_s_dtype(caplog):
    model, _ = pair("deepseek_v3")
    config = fastdecode.BatchingConfig(kv_cache_dtype="fp8", return_logprobs=True, num_blocks=4)
    choice.assert_right(model.generate_batch(texts(7), None, config, max_new_tokens=4).values(), model, [None])
    assert "latent attention reads no FP8, so layers [0, 1] keep" in caplog.text


def test_fewer_kv_heads_are_refused():
    with pytest.raises(Unsupported, match="num_key_value_heads"):
        pair("deepseek_v3", {"num_key_value_heads": CONFIGS["deepseek_v3"]["num_attention_heads"] // 2})


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("kimi_linear", "qk_rope_head_dim", 0),
        ("deepseek_v3", "qk_nope_head_dim", 0),
        ("deepseek_v3", "num_experts_per_tok", 9),
        ("nemotron_h_experts", "num_experts_per_tok", 9),
    ],
)
def test_patch_names_a_size_that_the_ops_do_not_take(name, option, value):
    with pytest.raises(Unsupported, match=option):
        pair(name, {option: value})


def test_every_expert_of_the_best_groups_may_be_chosen():
    assert_is_right(*pair("deepseek_v3", {"num_experts_per_tok": 8}))


def test_an_fp8_checkpoint_whose_blocks_cut_through_heads_and_the_shared_key(tmp_path):
    sizes = {"hidden_size": 256, "kv_lora_rank": 256, "qk_rope_head_dim": 64, "qk_nope_head_dim": 96, "v_head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    twin = write(tmp_path, "deepseek_v3", "fp8-block", **sizes)
    model = fastdecode.load(tmp_path, strict=True)
    attention = model.model.layers[0].self_attn
    assert all(isinstance(each.weight, PackedTensor) for each in (attention.kv_a_proj_with_mqa, attention.kv_b_proj))
    assert_is_right(model, twin)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("packed", [False, True])
def test_the_kernel_check_attends_in_both_ways(expansions, backend, packed):
    decoder = families.read(build("axk1", first_k_dense_replace=0, num_hidden_layers=1, n_routed_experts=6).bfloat16())
    with mock.patch.object(latent, "latent_attention", wraps=latent.latent_attention) as on_latents:
        check_kernels(decoder, decoder.on(backend), Shape(2, 65, page_size=16 * packed, packed=packed), Report(False))
    assert on_latents.called and expansions.called
