"""Pickles of whole models in int8, with their logits. They are Phi-3s, whose stock modules run on every transformers.

whole-1.pt      is also patched, with strict=True and max_length=77, and steered.
unpatched-0.pt  is from before quantised models could be saved, and has `refuse_to_save` as its `save_pretrained`.
unpatched-1.pt  has a `FastdecodeQuantizer`, and names its stock class.
unpatched-2.pt  names `new_quantised`.
"""

from pathlib import Path

import pytest
import torch

import fastdecode
from tests.models import assert_matches_oracle, generate


def stored(name):
    sample = torch.load(Path(__file__).with_name(name), weights_only=False)
    return sample["model"], sample["ids"], sample["logits"]


def test_a_steered_quantised_patched_model():
    model, ids, logits = stored("whole-1.pt")
    torch.testing.assert_close(model(ids).logits, logits)
    assert_matches_oracle(generate(model, {"input_ids": ids}, 2, output_logits=True), model, torch.ones_like(ids))
    with pytest.raises(ValueError, match="max_length=77"):
        generate(model, {"input_ids": ids}, 100)
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", ["whole-1.pt", "unpatched-0.pt", "unpatched-1.pt", "unpatched-2.pt"])
def test_each_saves_as_it_is(name, tmp_path):
    model, ids, logits = stored(name)
    torch.testing.assert_close(model(ids).logits, logits)
    model.save_pretrained(tmp_path)
    state = {key: each.clone() for key, each in model.state_dict().items()}
    model.model.norm.weight.data.mul_(3)
    model.save_pretrained(tmp_path, state_dict=state, max_shard_size="5KB")
    loaded = fastdecode.load(tmp_path, strict=True).state_dict()
    assert all(torch.equal(loaded[key] + 0, state[key] + 0) for key in state)
