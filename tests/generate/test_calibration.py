"""int4 rounds each matrix to suit the inputs that it gets on texts of the model's own."""

import copy
from collections import defaultdict

import pytest
import torch

import fastdecode
from fastdecode import families
from fastdecode.engine import calibration
from fastdecode.quantization.affine import INT4, INT4_64
from fastdecode.quantization.feedback import moments_of
from fastdecode.quantization.tensor import PackedTensor
from tests.models import build, relative_error


def output_error(rounded, matrix, inputs):
    return (inputs @ (rounded - matrix).T).norm()


@torch.no_grad()
def inputs_in_stock(model, texts):
    """For each linear module's name: (tokens, width)."""
    found, model = defaultdict(list), copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given, name=name: found[name].append(given[0].flatten(0, -2)))
    model(torch.tensor(texts), use_cache=False)
    return {name: torch.cat(each) for name, each in found.items()}


@pytest.mark.parametrize("width", [40, 200, 1600])  # less than a group, a part of one, and several blocks
def test_feedback_lowers_the_error_on_new_inputs_of_the_same_kind(width):
    torch.manual_seed(0)
    matrix, mixing = torch.randn(24, width), torch.randn(width // 16, width)
    seen, unseen = torch.randn(2, 2048, len(mixing)) @ mixing + 0.2 * torch.randn(2, 2048, width)
    fed_back, nearest = INT4_64.quantize(matrix, moments_of(seen)), INT4.quantize(matrix)
    errors = [output_error(each.dequantize(slice(None)), matrix, unseen) for each in (fed_back, nearest)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("inputs", [torch.zeros(5, 70), torch.full((5, 70), torch.nan), torch.ones(1, 70)])
def test_useless_inputs_do_no_harm(inputs):
    matrix = torch.randn(9, 70, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1] = 0, 0.5
    rounded = INT4_64.quantize(matrix, moments_of(inputs)).dequantize(slice(None))
    assert rounded[:2].equal(matrix[:2]) and (rounded - matrix).norm() < 0.12 * matrix.norm()


@pytest.mark.parametrize("name", ["llama", "nemotron_h_experts", "falcon_7b", "qwen3_next", "gemma4_text"])
def test_the_moments_are_those_of_stocks_inputs_and_lower_each_error(name):
    stock = build(name)
    with torch.no_grad():
        decoder = families.read(stock)
        inputs = inputs_in_stock(stock, calibration.own_texts(decoder))
        known = {matrix.data_ptr(): moments for matrix, moments in calibration.input_moments(decoder)}
    weights = dict(fastdecode.quantize(build(name), "int4").named_parameters())
    calibrated = [key for key in inputs if getattr(weights.get(f"{key}.weight"), "packing", None) == "int4_64"]
    assert len(calibrated) > len(inputs) / 2
    for key in calibrated:
        matrix = stock.get_submodule(key).weight.detach()
        assert relative_error(known[matrix.data_ptr()].flatten(), moments_of(inputs[key]).flatten()) < 5e-4
        plain = PackedTensor.of(matrix, "int4_64")
        ours, nearest = (output_error(each.values(), matrix, inputs[key]) for each in (weights[f"{key}.weight"], plain))
        assert ours < nearest


def test_the_result_is_the_same_each_time_and_no_random_number_is_drawn():
    first, second = build("nemotron_h"), build("nemotron_h").train()
    state = torch.get_rng_state()
    fastdecode.quantize(first, "int4")
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(1)
    fastdecode.quantize(second, "int4")
    assert second.training
    assert all((one + 0).equal(other + 0) for one, other in zip(first.parameters(), second.parameters(), strict=True))


def test_a_model_that_writes_nothing_is_rounded_without_moments():
    model = build("llama")
    model.model.norm.weight.data[0] = torch.nan
    assert fastdecode.quantize(model, "int4").model.layers[0].mlp.up_proj.weight.packing == "int4"
