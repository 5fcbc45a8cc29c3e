"""A model on several devices. CPU tensors forget their index, so the places are given, as cpu:0, cpu:1 and so on."""

import copy

import pytest
import torch
from transformers import DynamicCache

import fastdecode
from fastdecode.blocks import stages
from fastdecode.checkpoints import placing
from fastdecode.hf.runtime import runtime_of
from tests.checkpoints.writers import write
from tests.models import (
    EVERY_FAMILY,
    assert_matches_oracle,
    build,
    cache_of,
    generate,
    next_turn,
    pair,
    prompts,
    with_foreign_head,
)
from tests.rehearsal.graphs import stand_in_graphs
from tests.support import NATIVE, TRITON

BATCH = prompts(9, 4, 6)


def one_each(count):
    return range(count)


def halves(count):
    return [2 * place // count for place in range(count)]


def tied_head(count):
    return [*halves(count)[:-1], 0]


@pytest.fixture
def spread(monkeypatch):
    def place(indices):
        def places(decoder):
            return [torch.device("cpu", index) for index in indices(len(decoder.layers) + 3)]

        monkeypatch.setattr(stages, "places", places)

    place(halves)
    return place


def check(model, stock, batch=BATCH, steps=8, **options):
    output = generate(model, batch, steps, **{"output_logits": True} | options)
    assert_matches_oracle(output, stock, batch["attention_mask"])
    assert "cpu:0 → cpu:1" in fastdecode.explain(model)
    return output


@pytest.mark.parametrize("name", [name for name in EVERY_FAMILY if name not in ("zamba2", "gemma4_text")])
def test_every_family_with_a_stage_for_each_part(spread, name):
    spread(one_each)
    check(*pair(name))


@pytest.mark.parametrize("name", ["zamba2", "gemma4_text"])
def test_layers_that_read_the_embedding_fall_back(spread, name):
    with pytest.raises(RuntimeError, match="layer reads the embedding"):
        generate(pair(name)[0], BATCH)


@pytest.mark.parametrize(("name", "packing"), [("llama", "int4_64"), ("gemma4_text", "int4")])
def test_int4_is_calibrated_unless_the_model_falls_back(spread, name, packing):
    assert fastdecode.quantize(build(name), "int4").model.layers[-1].mlp.up_proj.weight.packing == packing


@pytest.mark.parametrize("backend", [NATIVE, "reference"])
@pytest.mark.parametrize("indices", [halves, tied_head])
@pytest.mark.parametrize("name", ["nemotron_h", "llama_biased_tied"])
def test_turns_drafts_beams_and_records(spread, name, indices, backend):
    spread(indices)
    model, stock = pair(name, backend=backend)
    first = check(model, stock)
    turn = next_turn(first.sequences, BATCH["attention_mask"], 3, 5, 2)
    check(model, stock, turn, past_key_values=copy.deepcopy(cache_of(first)))
    check(model, stock, past_key_values=DynamicCache(config=model.config))
    check(model, stock, prompts(7), output_logits=False, assistant_model=build(name))
    assert fastdecode.explain(model).acceptance == 1
    one, options = prompts(7), {"output_hidden_states": True}
    assert generate(model, one, num_beams=3).sequences.equal(generate(stock, one, num_beams=3).sequences)
    ours, theirs = (generate(each, one, 3, **options).hidden_states for each in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    expected = stock(**one).logits.log_softmax(-1)[:, :-1].gather(2, one["input_ids"][:, 1:, None])[..., 0]
    torch.testing.assert_close(fastdecode.score(model, **one)[:, 1:], expected, atol=1e-4, rtol=1e-4)


def test_hooks_steering_states_and_batches(spread):
    model, stock = pair("nemotron_h")
    whole = generate(model, BATCH, output_ssm_states=True)
    texts = [BATCH["input_ids"][0, :length].tolist() for length in (9, 3, 5)]
    for text, output in zip(texts, model.generate_batch(texts, max_new_tokens=5).values(), strict=True):
        assert text + output.generated_tokens == stock.generate(torch.tensor([text]), max_new_tokens=5)[0].tolist()
    spread(lambda count: [0] * count)
    torch.testing.assert_close(
        whole.ssm_states, generate(pair("nemotron_h")[0], BATCH, output_ssm_states=True).ssm_states
    )
    spread(halves)
    for each in (model, stock):
        fastdecode.steer(each, 0, torch.ones(36))
        each.model.layers[3].mixer.register_forward_hook(lambda module, inputs, output: 2 * output)
    check(model, stock)


@pytest.mark.parametrize("backend", [TRITON])
def test_each_stage_is_a_graph_of_its_own_and_steps_run_ahead(spread, backend, monkeypatch):
    monkeypatch.setattr("fastdecode.engine.runner.QUEUES_STEPS", ("cpu",))
    model, stock = pair("nemotron_h", {"hybrid_override_pattern": "M*"}, backend=backend, compile=True)
    with stand_in_graphs():
        check(model, stock, prompts(3), 4, output_logits=False)
    (step,) = fastdecode.explain(model).steps
    assert step.graph and step.method == "torch.compile, in 2 stages"


def test_a_module_that_is_called_is_traced_in_its_stage(spread, traced):
    model, stock = pair("llama", backend="reference", compile=True)
    check(with_foreign_head(model), stock)
    assert len(traced) == 2
    assert fastdecode.explain(model).steps[0].method == "torch.compile, traced, in 2 stages"


def test_state_is_sized_for_each_device(spread, monkeypatch):
    model, _ = pair("llama")
    layout = runtime_of(model).runner(model).layout
    assert [len(part.layers) for part in layout.by_device()] == [0, 2]
    monkeypatch.setattr("fastdecode.cache.store.free_bytes", lambda device: 1 << 30 if device.index else 100)
    with pytest.raises(MemoryError, match="cpu:0 has"):
        generate(model, BATCH)


def test_a_packed_checkpoint_is_spread_by_its_packed_size(spread, tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    twin = write(tmp_path, "llama", "awq", hidden_size=256, intermediate_size=512, num_attention_heads=4)
    room = sum(each.nbytes for each in twin.parameters()) // 5
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(accelerate.utils.modeling, "get_max_memory", lambda given: given)
    asked, real = [], accelerate.dispatch_model

    def dispatch(model, device_map, **options):
        asked.append(device_map)
        real(model, dict.fromkeys(device_map, "cpu"), force_hooks=True, **options)

    monkeypatch.setattr(accelerate, "dispatch_model", dispatch)
    monkeypatch.setattr(placing, "device_of", lambda name, device_map: torch.device("cpu"))
    monkeypatch.setattr(placing, "_device", lambda place: torch.device("cpu", place))
    model = fastdecode.load(tmp_path, device_map="auto", max_memory={0: room, 1: room}, strict=True)
    assert {device.index for device in asked[0].values()} == {0, 1} and hasattr(model.lm_head, "_hf_hook")
    assert "14 × 4-bit" in fastdecode.explain(model)
    check(model, twin, output_hidden_states=True)
    torch.testing.assert_close(model(**BATCH).logits, twin(**BATCH).logits, atol=1e-4, rtol=1e-4)
