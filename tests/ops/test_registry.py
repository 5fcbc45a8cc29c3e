"""What torch is told about the ops that take their arguments by name."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastdecode.ops.embed import embed
from fastdecode.ops.experts import experts
from fastdecode.ops.linear import linear
from fastdecode.ops.norm import norm
from fastdecode.ops.registry import observing
from fastdecode.ops.route import route
from tests.ops.backends import BFLOAT16
from tests.ops.weights import weight_of


def calls():
    x, ids = torch.randn(2, 3, 64), torch.ones(2, 3, 1, dtype=torch.int32)
    weights = [weight_of(name, 4, 64) for name in ("nested4", "nested4/128")]
    stacks = dict(up=weight_of("int4", 2 * 8, 64), down=weight_of("int4", 2 * 64, 8), count=2)
    ranking = dict(bias=None, softmax=True, groups=1, kept_groups=1, normalise=True, scale=1.0)
    return {
        "linear": (linear, dict(x=x, weights=weights, dtype=BFLOAT16, gated=True)),
        "embed": (embed, dict(ids=ids[..., 0].long(), weight=weight_of("int8", 9, 70))),
        "experts": (experts, dict(x=x, ids=ids, shares=ids.float(), **stacks, activation="relu", gated=False)),
        "norm": (norm, dict(x=x.half(), eps=0.1, residual=x)),
        "route": (route, dict(logits=x, choices=5, **ranking)),
    }


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.call = (op, args, kwargs or {})
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", list(calls()))
def test_the_compiler_is_told_what_an_op_returns(name):
    function, arguments = calls()[name]
    with Dispatched() as seen:
        function(**arguments, backend="reference")
    assert seen.call[0].name() == f"fastdecode::{name}"
    torch.library.opcheck(*seen.call, test_utils=("test_schema", "test_faketensor"))


def test_an_observer_gets_weights_and_defaults_by_name():
    given, seen = calls()["linear"][1], {}

    def observer(op, arguments, mutated):
        seen.update(arguments)
        return op(**arguments)

    with observing(observer):
        linear(**given, backend="reference")
    assert (seen["activation"], seen["backend"]) == ("none", "reference")
    for ours, theirs in zip(seen["weights"], given["weights"], strict=True):
        assert (ours.format, ours.shape) == (theirs.format, theirs.shape)
        assert [each.data_ptr() for each in ours.tensors] == [each.data_ptr() for each in theirs.tensors]


def test_arguments_by_position_and_missing_tensors_are_refused():
    with pytest.raises(TypeError, match="positional"):
        norm(torch.ones(1, 1, 2), eps=0.1, backend="reference")
    with pytest.raises(TypeError, match="experts: shares must be a tensor, got None"):
        experts(**calls()["experts"][1] | {"shares": None}, backend="reference")
