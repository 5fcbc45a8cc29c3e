"""Each fault gets an error that names the file and the tensor."""

import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fastdecode
from tests.checkpoints.writers import E4M3, FORMATS, compressed, configure, save, tensors_in, write
from tests.models import build

UP = "model.layers.1.mlp.up_proj."
EXPERT = "model.layers.1.mlp.experts.3."


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {}

    def folder_of(family, kind):
        if (family, kind) not in folders:
            folders[family, kind] = folder = tmp_path_factory.mktemp("written")
            write(folder, family, kind) if kind else build(family).save_pretrained(folder)
        return folders[family, kind]

    return folder_of


def assert_refused(folder, *words, **arguments):
    with pytest.raises(ValueError, match=".*".join(map(re.escape, words))):
        fastdecode.load(folder, **arguments)


def test_codes_that_stock_has_saved_without_their_scales(written, tmp_path):
    AutoModelForCausalLM.from_pretrained(written("llama", "modelopt-fp8"), dtype=torch.float32).save_pretrained(
        tmp_path
    )
    assert_refused(tmp_path, "model.safetensors", "_proj.weight holds quantised codes without their scales")


def test_a_scale_of_our_own_format_that_is_nan(written, tmp_path):
    fastdecode.load(written("llama", "awq")).save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path)
    tensors[UP + "weight_scales"].fill_(torch.nan)
    save(tmp_path, tensors)
    assert_refused(tmp_path, UP + "weight_scales", "nan")


def gone(tensor):
    return None


def extra(tensor):
    return torch.ones(50)


def shorter(tensor):
    return tensor[:-1]


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("kind", "key", "change", "words"),
    [
        ("modelopt-fp8", UP + "weight_scale", gone, "is missing"),
        ("modelopt-fp8", UP + "weight", gone, "is missing"),
        ("modelopt-fp8", UP + "weight_scale", filled(torch.nan), "holds nan"),
        ("modelopt-fp8", UP + "weight", filled(torch.nan), "holds nan"),
        ("modelopt-fp8", UP + "weight", torch.Tensor.bfloat16, "is torch.bfloat16"),
        ("modelopt-fp8", UP + "weight", lambda tensor: tensor.to(torch.float8_e5m2), "is torch.float8_e5m2"),
        ("modelopt-fp8", UP + "weight", lambda tensor: tensor.view(torch.uint8), "is stored as nvfp4"),
        ("modelopt-fp8", UP + "weight_scale_2", extra, "has no meaning"),
        ("modelopt-fp8", UP + "pre_quant_scale", extra, "has no place"),
        ("modelopt-fp8", "model.norm.weight", gone, "is missing"),
        ("modelopt-fp8", "model.norm.weight", shorter, "has the shape [35], expected [36]"),
        ("fp8-block", UP + "weight_scale_inv", gone, "is missing"),
        ("fp8-block", UP + "weight_scale_inv", lambda tensor: tensor[:, :1], "has the shape [7, 1], expected [7, 2]"),
        ("modelopt-nvfp4", UP + "weight_scale_2", gone, "is missing"),
        ("modelopt-nvfp4", UP + "weight_scale", lambda tensor: (-tensor.float()).to(E4M3), "holds nan or a negative"),
        ("modelopt-nvfp4", UP + "weight_scale", torch.Tensor.float, "is torch.float32"),
        ("ct-nvfp4", UP + "weight_global_scale", filled(0), "is 0"),
        ("ct-mxfp4", UP + "weight_scale", filled(255), "holds nan"),
        ("ct-w4-zeros", UP + "weight_zero_point", gone, "is missing"),
        ("ct-w4-zeros", UP + "weight_packed", shorter, "has the shape"),
        ("ct-w4-zeros", UP + "weight_shape", filled(36), "is [36, 36], expected [50, 36]"),
        ("ct-w4-signed-zeros", UP + "weight_zero_point", filled(9), "doesn't fit"),
        ("ct-w4-act-order", UP + "weight_g_idx", gone, "is missing"),
        ("gptq-act-order", UP + "g_idx", gone, "is missing"),
        ("gptq-act-order", UP + "g_idx", filled(0), "doesn't put 32 inputs"),
        ("gptq-act-order", UP + "bias", extra, "has no place"),
        ("awq", UP + "qzeros", gone, "is missing"),
        ("awq", UP + "scales", filled(torch.inf), "holds nan or inf"),
        (None, UP + "weight", gone, "is missing"),
        (None, UP + "weight", shorter, "has the shape [49, 36], expected [50, 36]"),
        (None, UP + "weight_scale", extra, "has no place"),
    ],
)
def test_a_faulty_tensor(written, tmp_path, kind, key, change, words):
    shutil.copytree(written("llama", kind), tmp_path, dirs_exist_ok=True)
    tensors = tensors_in(tmp_path)
    tensors[key] = change(tensors.get(key))
    save(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    assert_refused(tmp_path, "model.safetensors: ", f"{key} {words}")


def test_faulty_experts(written, tmp_path):
    shutil.copytree(written("qwen3_next", "gptq"), tmp_path, dirs_exist_ok=True)
    tensors = tensors_in(tmp_path)
    others = {key: each for key, each in tensors.items() if not key.startswith(EXPERT + "up_proj")}
    surplus = {key.replace(".3.", ".6."): each.clone() for key, each in tensors.items() if key.startswith(EXPERT)}
    for faulty, words in [
        (others, ["experts.3.up_proj.weight is missing for model.layers.1"]),
        (others | {EXPERT + "up_proj.weight": torch.ones(14, 36)}, [EXPERT + "up_proj.weight isn't quantised"]),
        (tensors | surplus, ["experts.6.", "has no place among 6 experts"]),
        (tensors | {(key := EXPERT + "up_proj.g_idx"): tensors[key].flip(0)}, [EXPERT, "another act-order"]),
    ]:
        save(tmp_path, faulty)
        assert_refused(tmp_path, "model.safetensors: ", *words)


@pytest.mark.parametrize("kind", ["awq", None])
def test_faulty_files(written, tmp_path, kind):
    shutil.copytree(written("llama", kind), tmp_path, dirs_exist_ok=True)
    save(tmp_path, tensors_in(tmp_path), shards=2)
    shard = tmp_path / "model-1.safetensors"
    content = shard.read_bytes()
    shard.write_bytes(content[:-3])
    assert_refused(tmp_path, "model-1.safetensors: it is truncated", " model.")
    shard.write_bytes(content[:50])
    assert_refused(tmp_path, "model-1.safetensors: it is truncated")
    shutil.copy(tmp_path / "model-0.safetensors", shard)
    assert_refused(tmp_path, "model-1.safetensors: ", "is also in model-0.safetensors")
    shard.unlink()
    assert_refused(tmp_path, "model-1.safetensors: it is missing", " model.")
    (tmp_path / "model.safetensors.index.json").write_text("{")
    assert_refused(tmp_path, "model.safetensors.index.json: it is not valid JSON")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "aqlm"}, "quant_method is 'aqlm'"),
        (FORMATS["gptq"][0] | {"bits": 3}, "bits is 3"),
        (FORMATS["gptq"][0] | {"group_size": 48}, "group_size is 48"),
        (FORMATS["gptq"][0] | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (FORMATS["awq"][0] | {"version": "gemv"}, "version is 'gemv'"),
        (FORMATS["fp8-block"][0] | {"weight_block_size": [128, 100]}, "weight_block_size is [128, 100]"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        (
            FORMATS["ct-w4"][0] | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
            "transform_config",
        ),
        (FORMATS["ct-w4"][0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed("marlin-24", strategy="channel"), "format is 'marlin-24'"),
        (compressed("pack-quantized", num_bits=2, strategy="channel"), "num_bits is 2"),
    ],
)
def test_an_unknown_scheme_is_refused_without_the_weights(tmp_path, settings, words):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    configure(tmp_path, quantization_config=settings)
    assert_refused(tmp_path, "config.json: ", words)


def test_an_unknown_family_is_refused_without_the_weights(tmp_path):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    assert_refused(tmp_path, "does not support", "gpt2")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "can't be offloaded, but the device_map puts lm_head"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"no_such_option": 1}, "doesn't take no_such_option"),
        ({"variant": "other"}, "can be found"),
    ],
)
def test_arguments_that_a_packed_checkpoint_cannot_follow(written, arguments, words):
    assert_refused(written("llama", "awq"), words, **arguments)
