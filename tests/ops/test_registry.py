"""How an op is called: directly, or through torch's dispatcher, and what torch is told about it."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastdecode.ops.embed import embed
from fastdecode.ops.experts import experts
from fastdecode.ops.linear import linear
from fastdecode.ops.norm import norm
from fastdecode.ops.registry import observing
from fastdecode.ops.route import route
from fastdecode.quantization.plain import plain
from fastdecode.quantization.read_only import View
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


def test_a_misspelt_or_missing_argument_is_refused_on_both_paths():
    x = torch.ones(1, 1, 2)
    for path in (contextlib.nullcontext(), Dispatched()):
        with path, pytest.raises(TypeError, match="centre"):
            norm(x=x, eps=0.1, centre=True, backend="reference")
        with path, pytest.raises(TypeError, match="eps"):
            norm(x=x, backend="reference")


def test_an_op_goes_through_the_dispatcher_only_while_torch_traces():
    def dispatched():
        with torch.profiler.profile() as profile:
            norm(x=x, eps=0.1, backend="reference")
        return "fastdecode::norm" in [event.key for event in profile.key_averages()]

    x = torch.ones(1, 1, 2)
    assert not dispatched()
    with Dispatched():
        assert dispatched()


def test_a_direct_call_gives_scalars_their_declared_types():
    """Triton would compile another kernel for an integer where it expects a float."""
    with observing(lambda op, arguments, mutated: arguments):
        seen = norm(x=torch.ones(1, 1, 2), eps=1, groups=np.int64(1), center=0, backend="reference")
    assert [type(seen[name]) for name in ("eps", "groups", "center")] == [float, int, bool]


@pytest.mark.parametrize("disguise", [View, lambda tensor: torch._neg_view(-tensor)], ids=["subclass", "negated"])
def test_a_tensor_whose_memory_does_not_hold_its_values_is_read_by_its_values(backend, disguise):
    x, weight, gains = backend.random(1, 2, 8), backend.random(3, 8), backend.random(3)
    plainly = dict(x=x, weights=[plain(weight)], gains=gains)
    expected = linear(**plainly, dtype=x.dtype, backend=backend.name)
    for changed in (dict(x=disguise(x)), dict(weights=[plain(disguise(weight))]), dict(gains=disguise(gains))):
        assert linear(**plainly | changed, dtype=x.dtype, backend=backend.name).equal(expected)


def test_meta_tensors_give_a_result_without_running_a_kernel():
    assert norm(x=torch.ones(1, 2, 4, device="meta"), eps=0.1, backend="native").shape == (1, 2, 4)
