"""Patching and generating leave each parameter where and as it lies, and leave nothing behind in the process."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import optimizer

import fastdecode
from tests.generate.test_extend import NemotronHForCausalLM, with_a_module_for_each_expert
from tests.models import EVERY_FAMILY, assert_matches_oracle, build, generate, prompts


def with_separate_experts():
    return with_a_module_for_each_expert(NemotronHForCausalLM(build("nemotron_h_experts")))


def places(model):
    return {
        name: (id(each), each.data_ptr(), each.stride(), each.untyped_storage().nbytes(), each._version, [*vars(each)])
        for name, each in model.named_parameters()
    }


def assert_serves(model, stock, **options):
    batch = prompts(5)
    output = generate(fastdecode.patch(model, strict=True, **options), batch, 2, output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.parametrize("name", [*EVERY_FAMILY, "separate experts"])
def test_no_parameter_is_touched(name):
    model = with_separate_experts() if name == "separate experts" else build(name)
    before = places(model)
    generate(fastdecode.patch(model, strict=True), prompts(2), 2)
    assert places(model) == before
    assert places(fastdecode.unpatch(model)) == before


def test_no_hook_is_installed_for_the_whole_process():
    assert_serves(build("gpt_oss"), build("gpt_oss"))
    spaces = vars(optimizer) | vars(nn.modules.module)
    assert not [name for name, hooks in spaces.items() if name.startswith("_global_") and hooks]


@pytest.mark.parametrize("how", ["plainly", "on a copy", "resumed", "generating in a closure"])
def test_a_fused_optimiser_updates_gpt_oss_as_on_stock(how):
    def trained(patch):
        def backward():
            model.zero_grad()
            model(**batch, labels=batch["input_ids"]).loss.backward()

        def rollout():
            generate(model, batch, 2)
            backward()

        def adam():
            return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, fused=True)

        batch = prompts(5)
        model = patch(build("gpt_oss"))
        if how == "on a copy":
            model = copy.deepcopy(model)
        optimiser = adam()
        backward()
        optimiser.step()
        rollout()
        if how == "resumed":
            weights, moments = copy.deepcopy((model.state_dict(), optimiser.state_dict()))
            model = build("gpt_oss")
            model.load_state_dict(weights, assign=True)
            optimiser = adam()
            optimiser.load_state_dict(moments)
            backward()
        optimiser.step(rollout if how == "generating in a closure" else None)
        return model

    model = trained(lambda each: fastdecode.patch(each, strict=True))
    stock = trained(lambda each: each)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=1e-6, rtol=0)
    assert_serves(model, stock)


def test_gpt_oss_is_served_in_either_order_of_memory():
    model = build("gpt_oss")
    stack = model.model.layers[0].mlp.experts.down_proj
    stack.data = stack.data.mT.contiguous().mT
    before = places(model)
    with torch.inference_mode():
        assert_serves(model, build("gpt_oss"))
        assert_serves(copy.deepcopy(model), build("gpt_oss"))
    assert places(model) == before


def test_separate_experts_may_move_between_two_steps():
    def move(input_ids, scores):
        for expert in model.backbone.layers[1].mixer.experts[1:]:
            old = expert.up_proj.weight.data
            expert.up_proj.weight.data = old.clone()
            old.fill_(torch.nan)
            expert.down_proj.weight.share_memory_()
        return scores

    model = fastdecode.patch(with_separate_experts(), strict=True)
    batch = prompts(2)
    output = generate(model, batch, 3, output_logits=True, logits_processor=[move])
    assert_matches_oracle(output, build("nemotron_h_experts"), batch["attention_mask"])


def test_separate_experts_in_a_traced_step(traced):
    model = with_separate_experts()
    model.lm_head.__class__ = type("OwnLinear", (nn.Linear,), {})
    assert_serves(model, build("nemotron_h_experts"), backend="reference", compile=True)
    assert traced
