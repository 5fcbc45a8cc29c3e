"""Every tensor of a folder is used, or named in an error."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fastdecode
from fastdecode.quantization.tensor import PackedTensor
from tests.checkpoints.writers import FORMATS, configure, save, tensors_in, write
from tests.models import CONFIGS, EVERY_FAMILY, assert_matches_oracle, build, generate, prompts

WITH_EXPERTS = [family for family in EVERY_FAMILY if any("expert" in name for name in CONFIGS[family])]
LORA_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def pieces(module, name, expert):
    """Views of one expert's part of a stack, by their names in the files, with matrices as (outputs, inputs)."""
    part = "bias" if name.endswith("_bias") else "weight"
    own = getattr(module, name).data[expert]
    own = own.T if module.is_transposed and part == "weight" else own
    if not name.startswith("gate_up"):
        return {f"{name.removesuffix('_bias')}.{part}": own}
    gate, up = own.chunk(2) if module.is_concatenated else (own[::2], own[1::2])
    return {f"gate_proj.{part}": gate, f"up_proj.{part}": up}


@pytest.mark.parametrize("kind", [None, "modelopt-nvfp4"])
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_stored_one_by_one(tmp_path, family, kind):
    twin = build(family)
    twin.config.save_pretrained(tmp_path)
    tensors = {key: each.clone() for key, each in twin.state_dict().items() if ".experts." not in key}
    stacks = [key for key in twin.state_dict() if key not in tensors]
    for key in stacks:
        owner, _, name = key.rpartition(".")
        for expert in range(len(twin.get_parameter(key))):
            for last, piece in pieces(twin.get_submodule(owner), name, expert).items():
                parts = {last: piece.clone()}
                if kind and piece.dim() == 2:
                    stored, values = FORMATS[kind][1](tuple(piece.shape))
                    parts = {last.removesuffix("weight") + part: each for part, each in stored.items()}
                    piece.copy_(values)
                tensors |= {f"{owner}.{expert}.{part}": each for part, each in parts.items()}
    save(tmp_path, tensors)
    if kind:
        configure(tmp_path, quantization_config=FORMATS[kind][0])
    model = fastdecode.load(tmp_path, dtype="float32", strict=True, attn_implementation="eager", backend="reference")
    for key in stacks:
        stack = model.get_parameter(key)
        assert isinstance(stack, PackedTensor) == (kind is not None and stack.dim() == 3)
        torch.testing.assert_close(stack + 0, twin.get_parameter(key))
    assert_matches_oracle(generate(model, prompts(4), 2, output_logits=True), twin, torch.ones(1, 4))


def base(folder, kind):
    if kind == "gptq":
        write(folder, "llama", "gptq")
    else:
        (build("llama") if kind == "plain" else fastdecode.quantize(build("llama"), kind)).save_pretrained(folder)


def adapted(base_folder, folder, **options):
    peft = pytest.importorskip("peft")
    model = fastdecode.load(base_folder)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("subfolder", ["", "inner"])
@pytest.mark.parametrize("kind", ["plain", "gptq", "int8"])
def test_an_adapter_beside_its_base(tmp_path, kind, subfolder):
    base(tmp_path / subfolder, kind)
    expected = adapted(tmp_path / subfolder, tmp_path / subfolder)
    model = fastdecode.load(tmp_path, subfolder=subfolder, adapter_name="mine", strict=True)
    torch.testing.assert_close(model(**prompts(5)).logits, expected(**prompts(5)).logits)
    assert model.active_adapters() == ["mine"]
    assert model.name_or_path == model.config.name_or_path == str(tmp_path)


@pytest.mark.parametrize("name", [None, "mine"])
def test_a_dora_adapter_keeps_its_magnitudes(tmp_path, name):
    peft = pytest.importorskip("peft")
    base(tmp_path / "base", "plain")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
    expected = peft.get_peft_model(fastdecode.load(tmp_path / "base"), config).eval()
    for key, weight in expected.named_parameters():
        if "magnitude" in key:
            weight.data.mul_(2)
    expected.save_pretrained(tmp_path / "adapter")
    model = fastdecode.load(tmp_path / "adapter", adapter_name=name)
    torch.testing.assert_close(model(**prompts(5)).logits, expected(**prompts(5)).logits)


def test_an_adapter_with_a_whole_module(tmp_path):
    peft = pytest.importorskip("peft")
    base(tmp_path / "base", "gptq")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["lm_head"])
    expected = peft.get_peft_model(fastdecode.load(tmp_path / "base"), config)
    expected.lm_head.modules_to_save["default"].weight.data.mul_(2)
    expected.save_pretrained(tmp_path / "adapter")
    try:
        model = fastdecode.load(tmp_path / "adapter")
    except ValueError as refusal:  # transformers 5.17 finds no place for such a module
        assert "lm_head.weight has no place" in str(refusal) and transformers.__version__.startswith("5.17")
        return
    torch.testing.assert_close(model(**prompts(5)).logits, expected(**prompts(5)).logits)


@pytest.mark.parametrize("where", ["", "adapter"], ids=["beside", "alone"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(LORA_A), r"layers\.0\.self_attn\.q_proj\.lora_A.* is missing"),
        (lambda tensors: tensors.update({LORA_A: torch.ones(3, 3)}), r"lora_A.* has the shape \[3, 3\]"),
        (lambda tensors: tensors.update({LORA_A.replace("q_", "k_"): torch.ones(2, 36)}), r"k_proj.* has no place"),
    ],
)
def test_an_adapter_s_tensor_that_does_not_fit_is_named(tmp_path, where, change, message):
    base(tmp_path, "plain")
    adapted(tmp_path, tmp_path / where)
    file = tmp_path / where / "adapter_model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    with pytest.raises(ValueError, match=message):
        fastdecode.load(tmp_path / where)


def test_an_adapter_hides_no_fault_of_its_base_and_needs_its_config(tmp_path):
    base(tmp_path, "plain")
    adapted(tmp_path, tmp_path)
    save(tmp_path, tensors_in(tmp_path) | {"model.extra": torch.ones(1)})
    with pytest.raises(ValueError, match=r"model\.extra has no place"):
        fastdecode.load(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors: there is no adapter_config"):
        fastdecode.load(tmp_path)


def test_one_file_hides_no_shards(tmp_path):
    build("llama").save_pretrained(tmp_path)
    build("llama", seed=1).save_pretrained(tmp_path, max_shard_size="30KB")
    with pytest.raises(ValueError, match="would hide model-00001"):
        fastdecode.load(tmp_path)
    build("llama").save_pretrained(tmp_path)  # this leaves the index, without its shards
    fastdecode.load(tmp_path)


def test_the_file_that_the_config_names_is_read(tmp_path):
    twin = write(tmp_path, "llama", "gptq")
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    configure(tmp_path, transformers_weights="other.safetensors")
    torch.testing.assert_close(fastdecode.load(tmp_path)(**prompts(5)).logits, twin(**prompts(5)).logits)
