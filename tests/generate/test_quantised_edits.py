"""A write to a quantised weight is stored exactly, or is refused and changes nothing."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastdecode
from tests.models import build, generate, prompts


def step(weight, kind, **options):
    weight.grad = torch.ones(weight.shape)
    kind([weight], lr=0.1, **options).step()


def add_to_data(weight):
    weight.data += 1e-4


EDITS = {
    "whole": lambda w: w.mul_(2),
    "data": add_to_data,
    "new data": lambda w: setattr(w, "data", 2 * w),
    "copy": lambda w: w.copy_(torch.ones(w.shape)),
    "item": lambda w: w.__setitem__(1, 0.0),
    "masked item": lambda w: w.__setitem__(w > 0, 0.0),
    "row": lambda w: w[1].zero_(),
    "row's item": lambda w: w[1].__setitem__(2, 9.0),
    "row's data": lambda w: w[1].data.zero_(),
    "row's new data": lambda w: setattr(w[1], "data", 2 * w[1]),
    "column": lambda w: w.data[..., 3].mul_(0),
    "transpose": lambda w: w.mT[1].fill_(1),
    "flat": lambda w: w.view(-1)[:4].zero_(),
    "reshape": lambda w: w.reshape(2, -1).zero_(),
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "iteration": lambda w: next(iter(w)).zero_(),
    "no cast": lambda w: w.to(w.dtype).contiguous()[0].float().cpu().zero_(),
    "init": lambda w: torch.nn.init.normal_(w[:2]),
    "out": lambda w: torch.mul(w, 2, out=w),
    "out of a row": lambda w: torch.neg(w[0], out=w[1]),
    "foreach": lambda w: torch._foreach_mul_([torch.ones(1), w], 2.0),
    "numpy": lambda w: w.detach().numpy().fill(0),
    "a row's numpy": lambda w: np.asarray(w[1]).fill(0),
    "dlpack": lambda w: torch.from_dlpack(w[1]).zero_(),
    "max_norm": lambda w: F.embedding(torch.tensor([1]), w.flatten(0, -2), max_norm=1e-3),
    "SGD": lambda w: step(w, torch.optim.SGD),
    "foreach AdamW": lambda w: step(w, torch.optim.AdamW, foreach=True),
    "fused AdamW": lambda w: step(w, torch.optim.AdamW, fused=True),
}


@pytest.fixture(scope="module")
def weights():
    """A matrix, and a stack of experts."""
    layer = fastdecode.quantize(build("gpt_oss"), "int8").model.layers[0]
    return layer.self_attn.o_proj.weight, layer.mlp.experts.down_proj


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_a_write_is_refused_and_changes_nothing(weights, edit, mode):
    for weight in weights:
        before, plain = weight + 0, torch.nn.Parameter(weight + 0, requires_grad=False)
        with mode():
            EDITS[edit](plain)
            with pytest.raises((ValueError, BufferError, RuntimeError), match=r"quantised weight|read-only"):
                EDITS[edit](weight)
        assert weight.equal(before) and (edit == "row's new data" or not plain.equal(before))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_can_be_read_and_their_copies_edited(weights, mode):
    for weight in weights:
        plain = weight + 0
        with mode():
            assert weight[1].tolist() == plain[1].tolist() and np.array_equal(weight.mT.numpy(), plain.mT)
            assert f"{weight.flatten()[5]:.4f} {weight[1]}" == f"{plain.flatten()[5]:.4f} {plain[1]}"
            row = weight[1]
            for twin in (row.clone(), row.double(), copy.deepcopy(row), pickle.loads(pickle.dumps(row))):
                assert type(twin) is torch.Tensor and twin.neg_().equal(-plain[1].to(twin.dtype))
            assert row.equal(plain[1]) and weight.copy_(plain) is weight
        x = torch.ones(weight.shape[-1], requires_grad=True)
        assert torch.autograd.grad((x @ weight.mT).sum(), x)[0].allclose(plain.flatten(0, -2).sum(0), atol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@torch.no_grad()
def test_weights_that_are_saved_replaced_and_restored_come_back_exactly(dtype):
    model = fastdecode.patch(fastdecode.quantize(build("llama"), dtype), strict=True)
    other = fastdecode.quantize(build("llama", seed=1), "int8")

    def logits():
        return generate(model, prompts(5), 1, output_logits=True).logits[0]

    first = logits()
    weight, new = (each.model.layers[0].mlp.up_proj.weight for each in (model, other))
    saved = weight.data
    weight.data = new.data
    assert weight.equal(new) and not logits().equal(first)
    weight.data = saved
    assert logits().equal(first)

    saved = weight.clone()
    weight.copy_(new)
    assert weight.equal(new) and not logits().equal(first)
    weight.copy_(saved)
    assert logits().equal(first)

    state = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="can't take new values"):
        model.load_state_dict(build("llama", seed=1).state_dict())
    model.load_state_dict(other.state_dict())
    model.load_state_dict(state)
    assert logits().equal(first)
