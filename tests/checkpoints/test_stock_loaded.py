"""`patch` on a model that `from_pretrained` has loaded from a quantised checkpoint."""

import copy
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import fastdecode
from fastdecode.quantization.tensor import PackedTensor
from tests.checkpoints.writers import FORMATS, configure, write
from tests.models import assert_matches_oracle, generate, prompts

WIDE = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 32}  # compressed-tensors needs whole groups


def stock_load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("kind", ["ct-w4-zeros", "ct-nvfp4", "ct-fp8"])
def test_packed_modules_of_compressed_tensors_are_served(tmp_path, kind):
    pytest.importorskip("compressed_tensors")
    twin, batch = write(tmp_path / "given", "llama", kind, **WIDE), prompts(5, 3)
    settings = copy.deepcopy(FORMATS[kind][0]) | {"quantization_status": "compressed", "ignore": ["lm_head"]}
    if kind == "ct-nvfp4":
        settings["config_groups"]["group_0"]["weights"] |= {"strategy": "tensor_group", "scale_dtype": "float8_e4m3fn"}
    configure(tmp_path / "given", quantization_config=settings)
    model = fastdecode.patch(stock_load(tmp_path / "given"), strict=True)
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, PackedTensor)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, fastdecode.load(tmp_path / "saved", strict=True)):
        assert_matches_oracle(generate(each, batch, output_logits=True), twin, batch["attention_mask"])
    torch.testing.assert_close(fastdecode.unpatch(model)(**batch).logits, twin(**batch).logits)


@pytest.mark.parametrize("files_remain", [True, False])
def test_a_model_whose_scales_were_dropped_is_refused(tmp_path, files_remain):
    write(tmp_path / "given", "nemotron_h", "modelopt-fp8")
    model = stock_load(tmp_path / "given")
    if not files_remain:
        shutil.rmtree(tmp_path / "given")
    for use in (fastdecode.patch, lambda model: fastdecode.quantize(model, "int8")):
        with pytest.raises(ValueError, match=r"in_proj.weight wrongly.*scales were dropped.*fastdecode.load"):
            use(model)
    assert "not patched" in fastdecode.explain(model)


def test_blocks_of_fp8_that_stock_has_expanded_are_served_unless_it_misplaced_them(tmp_path):
    pytest.importorskip("accelerate")
    twin, batch = write(tmp_path / "whole", "llama", "fp8-block", **WIDE), prompts(5)
    model = fastdecode.patch(stock_load(tmp_path / "whole"), strict=True)
    assert_matches_oracle(generate(model, batch), twin, batch["attention_mask"])
    write(tmp_path / "ragged", "llama", "fp8-block", **WIDE | {"intermediate_size": 48})
    with pytest.raises(ValueError, match="misplaced"):
        fastdecode.patch(stock_load(tmp_path / "ragged"))
