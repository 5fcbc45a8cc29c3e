"""The Triton kernels at the sizes of published models, which decide where tiles end and which masks are dropped.

Outputs and heads are few, since more of them only repeat a program.
"""

import itertools

import pytest

from tests.ops import published, test_attention, test_conv, test_delta, test_experts, test_linear, test_norm, test_ssm
from tests.ops.backends import BFLOAT16, FLOAT32, INTERPRETED
from tests.ops.weights import PACKED, weight_of

pytestmark = pytest.mark.parametrize(
    "backend",
    [pytest.param("triton", marks=INTERPRETED), pytest.param("triton-cuda", marks=[pytest.mark.gpu, pytest.mark.slow])],
    indirect=True,
)

RESTARTING = [(7168, 8, False), (10240, 8, False)]  # a tile divides these widths, but not their groups


def projections():
    """The packings take turns at the widths. With --slow, one row meets every width in every packing."""
    every_form = list(dict.fromkeys(published.INPUTS + RESTARTING))
    cases = [*itertools.product([1], ["plain"], every_form), *itertools.product([1], PACKED, RESTARTING)]
    cases += itertools.product([3], ["plain"], published.INPUTS)
    cases += itertools.product([17], ["plain"], published.HIDDEN + RESTARTING)
    for rows, forms in [(1, published.INPUTS), (3, published.NORMED), (17, published.HIDDEN[:4] + RESTARTING[:1])]:
        cases += zip(itertools.repeat(rows), itertools.cycle(PACKED), forms)
    others = [case for case in itertools.product([1], PACKED, every_form) if case not in cases]
    return [
        pytest.param(rows, packing, *form, marks=marks)
        for chosen, marks in ((dict.fromkeys(cases), ()), (others, pytest.mark.slow))
        for rows, packing, form in chosen
    ]


@pytest.mark.parametrize(("rows", "packing", "width", "groups", "center"), projections())
def test_linear_widths(backend, monkeypatch, rows, packing, width, groups, center):
    """One row is multiplied in fp32 whatever its dtype, so a packed weight meets fp32's tolerance there."""
    dtype = FLOAT32 if rows == 1 and packing != "plain" else BFLOAT16
    monkeypatch.setattr("fastdecode.kernels.common.processors", lambda device: 1)
    outputs = 24 if rows == 1 and packing == "plain" else 4  # on one processor, enough for a large layer's tile width
    arguments = test_linear.make(backend, (rows, 1), dtype, width, [outputs], groups, center)
    arguments["weights"] = [weight_of(packing, outputs, width, dtype, backend.device)]
    test_linear.check(backend, arguments, dtype)


@pytest.mark.parametrize(("width", "groups", "center"), published.NORMED)
def test_norm_widths(backend, width, groups, center):
    test_norm.check(backend, BFLOAT16, (1, 2), width, groups, (width, groups, center) in published.INNER, center)


@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize(("group", "head_dim", "half"), published.ATTENTION)
def test_attention_heads(backend, tokens, group, head_dim, half):
    arguments = test_attention.make(backend, BFLOAT16, tokens, [70], 72, group=group, head_dim=head_dim, half=half)
    test_attention.check(backend, arguments, BFLOAT16)


@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize(("head_dim", "size"), published.SSM)
def test_ssm_heads(backend, tokens, head_dim, size):
    test_ssm.check(backend, test_ssm.make(backend, BFLOAT16, tokens, head_dim, size, counts=[tokens]))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(("group", "key_dim", "value_dim"), published.DELTA)
def test_delta_heads(backend, tokens, group, key_dim, value_dim):
    test_delta.check(backend, BFLOAT16, tokens, 1, group, key_dim, value_dim, [tokens], True)


@pytest.mark.parametrize(
    ("tokens", "channels", "taps"), [*((1, *conv) for conv in published.CONV), (17, *published.CONV[0])]
)
def test_conv_channels(backend, tokens, channels, taps):
    test_conv.check(backend, BFLOAT16, tokens, channels, taps, taps, [tokens])


@pytest.mark.parametrize(("count", "choices"), published.EXPERTS)
def test_route(backend, count, choices):
    settings = dict(choices=choices, softmax=False, groups=1, kept_groups=1, normalise=True, scale=2.5)
    test_experts.check_route(backend, count, settings)


@pytest.mark.parametrize("tokens", [1, 3, 17])
@pytest.mark.parametrize(("count", "choices"), published.EXPERTS)
def test_expert_counts(backend, tokens, count, choices):
    test_experts.check(backend, tokens, False, "plain", FLOAT32, width=4, inner=2, count=count, choices=choices)


@pytest.mark.parametrize("packing", ["plain", "int4"])
@pytest.mark.parametrize(("width", "inner"), published.EXPERT_WIDTHS)
def test_expert_widths(backend, packing, width, inner):
    """The outputs of one projection are the inputs of the other, so only one of the two widths is large at a time."""
    for sizes in (dict(width=width, inner=8), dict(width=8, inner=inner)):
        test_experts.check(backend, 3, False, packing, BFLOAT16, **sizes, count=2, choices=1)
