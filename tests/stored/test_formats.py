"""What a released version stored must open in every later one. Add samples here, and never rewrite one."""

from pathlib import Path

import pytest
import torch

import fastdecode
from tests.models import assert_matches_oracle, build, generate, next_turn, prompts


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
