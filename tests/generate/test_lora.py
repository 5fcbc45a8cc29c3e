"""PEFT's LoRA, however it is switched, against the same model on stock code."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import fastdecode
from tests.checkpoints.test_saving import in_every_format
from tests.generate.test_libraries import WIDE, four_bits, replace_linears
from tests.models import assert_matches_oracle, build, generate, prompts
from tests.support import TRITON

peft = pytest.importorskip("peft")
BATCH = prompts(15, 3)


def config(targets="all-linear", **options):
    return peft.LoraConfig(r=5, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options)


def check(model, differs_from=None):
    """The ordinary forward of a patched model is stock's, so it is the oracle."""
    output = generate(model, BATCH, 3, output_logits=True)
    assert_matches_oracle(output, model, BATCH["attention_mask"])
    assert differs_from is None or not torch.allclose(output.logits[0], differs_from, atol=1e-3)
    return output.logits[0]


BASES = {
    "plain": lambda: build("llama_biased_tied"),
    "int8": lambda: fastdecode.quantize(build("llama"), "int8"),
    "nf4": lambda: replace_linears(build("llama", **WIDE), four_bits("nf4", True)),
}


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("base", BASES)
def test_every_switch_shows_in_the_next_call(base, patched_first):
    model = BASES[base]()
    model.is_loaded_in_4bit = base == "nf4"
    model = fastdecode.patch(model, strict=True, prefix_cache_bytes=1 << 20) if patched_first else model
    model = peft.get_peft_model(model, config())
    model = model if patched_first else fastdecode.patch(model, strict=True)
    first = check(model)
    assert "14 × adapter" in fastdecode.explain(model) and "called as modules" not in fastdecode.explain(model)
    with model.disable_adapter():
        check(model, first)
    model.add_adapter("second", config(["q_proj", "v_proj", "up_proj"], use_rslora=True))
    model.set_adapter("second")
    second = check(model, first)
    model.base_model.set_adapter(["default", "second"])
    both = check(model, second)
    model.base_model.model.model.layers[0].mlp.up_proj.set_scale("second", 4.0)
    scaled = check(model, both)

    model(input_ids=BATCH["input_ids"][:1], labels=BATCH["input_ids"][:1]).loss.backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.3).step()
    trained = check(model, scaled)
    if base == "int8":
        for safe_merge in (False, True):
            with pytest.raises(ValueError, match="Leave adapters unmerged"):
                model.merge_adapter(safe_merge=safe_merge)
        assert (check(model) - trained).norm() < 1e-4 * trained.norm()
        model.dequantize()
    model.merge_adapter()
    merged = check(model)
    assert "adapter" not in fastdecode.explain(model)
    assert (merged - trained).norm() < {"plain": 1e-4, "int8": 1e-4, "nf4": 0.5}[base] * trained.norm()
    model.unmerge_adapter()
    check(model)
    check(model.merge_and_unload(safe_merge=True), first)


@pytest.mark.parametrize(
    ("name", "targets", "backend"),
    [
        ("nemotron_h", ["in_proj", "k_proj", "down_proj", "lm_head"], "auto"),
        ("falcon_h1", ["in_proj", "k_proj", "gate_proj"], "auto"),
        ("phi3", "all-linear", "auto"),
        ("zamba2", ["q_proj", "in_proj"], "auto"),
        ("jamba", ["x_proj", "dt_proj"], "reference"),
        pytest.param("phi3", ["gate_up_proj"], "triton", marks=[*TRITON.marks, pytest.mark.slow]),
    ],
)
def test_other_families(name, targets, backend):
    model = fastdecode.patch(peft.get_peft_model(build(name), config(targets)), backend=backend, strict=True)
    check(model)
    assert "called as modules" not in fastdecode.explain(model)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_variants_are_called_as_modules(options):
    model = fastdecode.patch(peft.get_peft_model(build("llama_biased_tied"), config(**options)), strict=True)
    check(model)
    assert "called as modules" in fastdecode.explain(model)


@pytest.mark.parametrize("wrapped", [True, False], ids=["get_peft_model", "add_adapter"])
def test_an_adapter_over_every_packed_format_trains_saves_and_loads(wrapped, tmp_path):
    in_every_format(build("llama")).save_pretrained(tmp_path / "base")
    model = fastdecode.patch(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), strict=True, backend="reference")
    adapter = config(["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"])
    if wrapped:
        model = peft.get_peft_model(model, adapter)
    else:
        model.add_adapter(adapter)
    untrained = check(model)
    assert "15 × adapter" in fastdecode.explain(model) and "called as modules" not in fastdecode.explain(model)
    options = {"max_steps": 1, "learning_rate": 0.05, "gradient_checkpointing": True, "use_cpu": True, "report_to": []}
    texts = [dict.fromkeys(("input_ids", "labels"), BATCH["input_ids"][0])] * 2
    Trainer(model, TrainingArguments(tmp_path, **options), train_dataset=texts).train()
    trained = check(model.eval(), untrained)
    model.load_state_dict(model.state_dict())

    saved = tmp_path / "checkpoint-1"
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    for loaded in (AutoModelForCausalLM.from_pretrained(saved), peft.PeftModel.from_pretrained(base, saved)):
        torch.testing.assert_close(check(fastdecode.patch(loaded, strict=True, backend="reference")), trained)
