import copy

import pytest
import torch

from fastdecode.checkpoints.converters import convert
from fastdecode.checkpoints.converters.scheme import read_scheme
from tests.checkpoints.writers import FORMATS, gptq, mxfp4, words


def assert_holds(weight, values):
    torch.testing.assert_close(weight.dequantize(), values, rtol=1e-6, atol=0)
    for tensor, spec in zip(weight.tensors, weight.format.specs(weight.shape).values(), strict=True):
        assert tensor.is_contiguous() and tensor.dtype in spec.dtypes
        assert all(
            size == wanted for size, wanted in zip(tensor.shape, spec.shape, strict=True) if wanted != "matrices"
        )


@pytest.mark.parametrize("shape", [(136, 256), (13, 75), (1, 32)], ids=str)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_matrix_keeps_its_values_and_its_tensors_are_left_alone(kind, shape):
    settings, writer = FORMATS[kind]
    parts, values = writer(shape)
    before = copy.deepcopy(parts)
    weight = convert(parts, shape, read_scheme(settings))
    assert_holds(weight, values)
    assert (weight.order is not None) == ("act-order" in kind and shape[1] > 32)
    assert all(torch.equal(parts[name].float(), before[name].float()) for name in before)


def test_gpt_oss_blocks():
    parts, values = mxfp4((10, 96))
    blocks = {"blocks": parts["weight_packed"].view(10, 3, 16), "scales": parts["weight_scale"]}
    assert_holds(convert(blocks, (10, 96), read_scheme({"quant_method": "mxfp4"})), values)


def test_a_zero_point_of_0_in_the_first_version_of_gptq():
    parts, _ = gptq((8, 32), less=0)
    parts["qzeros"] = words(torch.tensor([[0, 5, 0, 0, 15, 1, 0, 7]]), 4)
    second = convert(parts, (8, 32), read_scheme(FORMATS["gptq"][0] | {"checkpoint_format": "gptq_v2"}))
    first = convert(parts | {"qzeros": parts["qzeros"] - 0x11111111}, (8, 32), read_scheme(FORMATS["gptq"][0]))
    assert_holds(first, second.dequantize())


def test_gptq_layers_with_settings_of_their_own():
    scheme = read_scheme(FORMATS["gptq"][0] | {"dynamic": {r"+:.*\.0\..*": {"bits": 8, "group_size": 64}, "-:x": {}}})
    for parts, values in (gptq((8, 128)), gptq((8, 128), bits=8, columns=64)):
        assert_holds(convert(parts, (8, 128), scheme), values)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC"])
def test_what_compressed_tensors_itself_writes(preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.Sequential(torch.nn.Linear(256, 24, bias=False, dtype=torch.bfloat16)).requires_grad_(False)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    layer = model[0]
    groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    layer.weight_scale.data = scale
    if not scheme.weights.symmetric:
        layer.weight_zero_point.data = zero
    values = fake_quantize(layer.weight, scale, zero, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    settings = compressor.quantization_config.model_dump()
    weight = convert(model[0].state_dict(), (24, 256), read_scheme(settings))
    assert torch.equal(weight.dequantize().bfloat16(), values)
