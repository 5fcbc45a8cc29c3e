"""`fastdecode.quantize`. The oracle is a plain model that holds the values the codes stand for."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import fastdecode
from fastdecode.quantization.tensor import TRANSPOSED, PackedTensor
from tests.models import EVERY_FAMILY, assert_matches_oracle, build, generate, pair, prompts, relative_error
from tests.support import TRITON, needs_native

# int4_64 moves values on purpose, to lower the outputs' error. test_calibration.py holds it to that.
WEIGHT_ERRORS = {"plain": 0, "int8": 0.01, "int4": 0.1, "int4_64": 0.15}


def unpacked(model, name):
    plain = build(name)
    plain.load_state_dict(model.state_dict())
    return plain


@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [(name, "int4", "auto") for name in [*EVERY_FAMILY, "llama_biased_tied", "gemma2_default"]]
    + [(name, "int8", backend) for name in ("llama", "nemotron_h_experts") for backend in ("auto", "reference")]
    + [pytest.param("nemotron_h_experts", "int4", "triton", marks=[*TRITON.marks, pytest.mark.slow])],
)
def test_the_fast_path_and_the_ordinary_forward_match_the_codes(name, dtype, backend):
    model, original = pair(name, backend=backend)
    assert fastdecode.quantize(model, dtype) is model
    stock, batch = unpacked(model, name), prompts(17, 3)
    assert_matches_oracle(generate(model, batch, 3, output_logits=True), stock, batch["attention_mask"])
    with torch.no_grad():
        ours, exact = (each(batch["input_ids"][:1]).logits for each in (model, stock))
    assert relative_error(ours, exact) < 5e-4
    for packed, new, old in zip(model.parameters(), stock.parameters(), original.parameters(), strict=True):
        packing = getattr(packed, "packing", "plain").removesuffix(TRANSPOSED)
        assert (new - old).norm() <= WEIGHT_ERRORS[packing] * old.norm()
    assert f"× {dtype}" in fastdecode.explain(model) and "called as modules" not in fastdecode.explain(model)


def test_the_originals_are_freed_and_a_tied_head_stays_tied():
    model, _ = pair("llama_biased_tied", {"hidden_size": 192, "intermediate_size": 128})
    generate(model, prompts(3))
    storages = [weakref.ref(each.untyped_storage()) for each in model.parameters() if each.dim() == 2]
    fastdecode.quantize(model, "int4")
    gc.collect()
    assert not any(storage() for storage in storages)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    weight = model.model.layers[0].mlp.up_proj.weight
    assert 8 * (weight.codes.nbytes + weight.scales.nbytes) / weight.numel() == 4.5


def test_refitting_beats_rounding_to_the_nearest_level():
    weight = torch.randn(64, 32)
    low, high = weight.aminmax(dim=1, keepdim=True)
    nearest = ((weight - low) / (high - low) * 15).round() / 15 * (high - low) + low
    assert (PackedTensor.of(weight, "int4").values() - weight).norm() < 0.95 * (nearest - weight).norm()
    constant = torch.full((2, 40), 0.5)
    assert PackedTensor.of(constant, "int4").values().equal(constant)


def test_it_can_be_copied_pickled_and_cast(tmp_path):
    model = fastdecode.patch(fastdecode.quantize(build("llama"), "int8"), strict=True)
    text = generate(model, prompts(5)).sequences
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert generate(twin, prompts(5)).sequences.equal(text)
    assert twin.half().float().dtype == torch.float32
    assert twin.bfloat16().lm_head.weight.dtype == torch.bfloat16 and generate(twin, prompts(5))
    with torch.inference_mode():
        assert twin(text).logits.dtype == torch.bfloat16

    torch.save(model.state_dict(), tmp_path / "state.pt")
    twin = fastdecode.quantize(build("llama", seed=1), "int8")
    twin.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert generate(twin, prompts(5)).sequences.equal(text)
    with pytest.raises(RuntimeError, match="can't be trained"):
        twin.requires_grad_()(text)


def test_a_state_dict_loads_whole_in_the_formats_that_it_has(tmp_path):
    """Format 1 has groups of 32 and int8 where `quantize` now uses groups of 64."""
    state = build("llama").state_dict()
    for key in (key for key in state if state[key].dim() == 2):
        state[key] = PackedTensor.of(state[key], "int4" if "mlp" in key or "o_proj" in key else "int8")
    stock, model = build("llama", seed=1), fastdecode.quantize(pair("llama")[0], "int4")
    generate(model, prompts(5))
    stock.load_state_dict(state)
    model.load_state_dict(state)
    model.save_pretrained(tmp_path)
    for each in (model, fastdecode.load(tmp_path, strict=True)):
        assert all(
            ours.values().equal(stock.get_parameter(key)) for key, ours in each.named_parameters() if ours.dim() == 2
        )
        assert_matches_oracle(generate(each, prompts(5), output_logits=True), stock, torch.ones(1, 5))


def test_bad_requests_change_nothing():
    model = build("llama")
    with pytest.raises(ValueError, match="'int8' or 'int4', got 'int3'"):
        fastdecode.quantize(model, "int3")
    model.lm_head.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"lm_head\.weight: it holds nan, inf"):
        fastdecode.quantize(model, "int8")
    assert not any(isinstance(each, PackedTensor) for each in model.parameters())
    with pytest.raises(ValueError, match="already quantised"):
        fastdecode.quantize(fastdecode.quantize(build("llama"), "int8"), "int4")


def interrupt_after(monkeypatch, owner, name, calls, counts=lambda *_: True):
    original, left = getattr(owner, name), [calls]

    def interrupting(*args):
        left[0] -= counts(*args)
        if left[0] == -1 and counts(*args):
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(owner, name, interrupting)


@pytest.mark.parametrize(
    ("name", "dtype", "packed", "placed"),
    [
        ("llama", "int8", 10, None),
        ("llama", "int4", 10, None),
        ("llama_biased_tied", "int8", None, 1),
        ("nemotron_h_experts", "int8", 5, None),
        ("gpt_oss", "int8", None, 6),
    ],
)
def test_an_interrupted_call_can_be_finished(monkeypatch, tmp_path, name, dtype, packed, placed):
    model, whole = pair(name)[0], fastdecode.quantize(build(name), dtype)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        if packed:
            interrupt_after(patches, PackedTensor, "of", packed)
        else:
            interrupt_after(patches, torch.nn.Module, "__setattr__", placed, lambda *a: isinstance(a[2], PackedTensor))
        fastdecode.quantize(model, dtype)
    generate(model, prompts(3), 2)
    if name == "llama":
        with pytest.raises(ValueError, match="ask for the same dtype"):
            fastdecode.quantize(model, {"int8": "int4", "int4": "int8"}[dtype])
    fastdecode.quantize(model, dtype).save_pretrained(tmp_path)
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert getattr(ours, "packing", None) == getattr(theirs, "packing", None)
        assert dtype == "int4" or ours.equal(theirs)  # int4's later layers are rounded to suit the quantised ones
    output = generate(fastdecode.load(tmp_path, strict=True), prompts(5), 2, output_logits=True)
    assert_matches_oracle(output, unpacked(model, name), torch.ones(1, 5))


@needs_native
@pytest.mark.parametrize(("name", "dtype"), [("llama", "int4"), ("llama", "int8"), ("qwen3_moe", "int4")])
@pytest.mark.parametrize("factor", [100, 1000])
@torch.no_grad()
def test_large_input_channels_cost_the_others_no_precision(name, dtype, factor):
    """The norms make two channels larger, and the weights that read them are as much smaller."""
    stock, channels = build(name), [5, 34]
    for key, weight in stock.model.layers.named_parameters():
        if "layernorm" in key:
            weight[channels] *= factor
        elif weight.dim() > 1 and "o_proj" not in key and "down_proj" not in key:
            weight[..., channels] /= factor
    fastdecode.quantize(stock.bfloat16(), dtype)
    output = generate(fastdecode.patch(copy.deepcopy(stock), strict=True), prompts(20), 16, output_logits=True)
    exact, theirs = (each(output.sequences[:, :-1]).logits[0, -16:] for each in (copy.deepcopy(stock).float(), stock))
    errors = [(logits - exact).norm(dim=-1).median() for logits in (torch.cat(output.logits), theirs)]
    assert errors[0] < 3 * errors[1]  # of the median step, since either may tip a router's choice
