"""What a released version stored must open in every later one. Add samples here, and never rewrite one."""

import importlib
import zipfile
from pathlib import Path

import pytest
import torch

import fastdecode
from tests.models import assert_matches_oracle, build, generate, next_turn, prompts

PICKLED_NAMES = """hf.cache.Cache hf.runtime.Runtime hf.subclass.new_patched hf.quantize.refuse_to_save
    hf.saving.FastdecodeQuantizer hf.saving.new_quantised hf.stored_weights.FastdecodeConfig hf.adapter_saving.set_aside
    hf.adapter_saving.put_back families.steering.AddVector quantization.tensor.rebuild hf.layer_state.LayerState
    hf.layer_state.Views hf.explain.Explanation hf.explain.Step"""


@pytest.fixture(scope="module")
def stored():
    return torch.load(Path(__file__).with_name("format-1.pt"), weights_only=False)


def restored(name, weights):
    model = build(name, time_step_min=1e-9)
    for parameter, saved in zip(sorted(model.named_parameters()), weights, strict=True):
        parameter[1].data = saved.float()
    return model


@pytest.mark.parametrize("name", ["nemotron_h", "mistral"])
def test_a_cache(stored, name):
    weights, text, mask, cache = stored[name]
    model, batch = fastdecode.patch(restored(name, weights), strict=True), next_turn(text, mask, 2, 3)
    output = generate(model, batch, past_key_values=cache, output_logits=True)
    assert_matches_oracle(output, restored(name, weights), batch["attention_mask"])


def test_a_patched_models_options_and_class(stored):
    runtime, new_patched, refuse_to_save = stored["model"]
    model = build("llama")
    twin = new_patched(type(model))
    vars(twin).update(vars(model), _fastdecode=runtime)
    with pytest.raises(ValueError, match="max_length=77"):
        generate(twin, prompts(3), 100)
    with pytest.raises(ValueError, match="can't be saved"):
        refuse_to_save()


@pytest.mark.parametrize("packing", ["int8", "int4"])
def test_a_quantised_weight(stored, packing):
    weight, values = stored[packing]
    torch.testing.assert_close(weight + 0, values)


def test_a_weight_in_groups_of_64():
    weight, values = torch.load(Path(__file__).with_name("int4_64.pt"), weights_only=False)
    assert weight.packing == "int4_64"
    torch.testing.assert_close(weight + 0, values)


def test_layer_states_and_an_explanation():
    sample = torch.load(Path(__file__).with_name("reports-1.pt"), weights_only=False)
    attention, mamba = sample["layers"]
    assert (attention.keys.shape, attention.get_seq_length(), attention.ssm) == ((1, 2, 4, 10), 4, None)
    mamba.states["ssm"] = torch.ones(1, 6, 7, 12)  # `Views` copies this into the state
    assert mamba.recurrent_states[0].eq(1).all()
    explanation = sample["explanation"]
    assert (explanation.backend, explanation.fast_calls, explanation.fallbacks) == ("native", 1, {})
    assert "NemotronHForCausalLM" in explanation
    assert list(map(str, explanation.steps)) == ["batch 1, capacity 256, greedy: tape"]


def pickled_in(sample):
    with zipfile.ZipFile(sample) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))


@pytest.mark.parametrize("path", PICKLED_NAMES.split())
def test_a_name_that_pickles_hold_has_a_sample_and_stays_where_it_is(path):
    module, _, name = f"fastdecode.{path}".rpartition(".")
    samples = map(pickled_in, Path(__file__).parent.glob("*.pt"))
    assert any(f"{module}\n{name}\n".encode() in sample for sample in samples)
    defined = getattr(importlib.import_module(module), name)
    assert (defined.__module__, defined.__name__) == (module, name)
