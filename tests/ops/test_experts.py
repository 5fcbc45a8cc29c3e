"""The choice of experts, and their layers."""

import pytest
import torch
import torch.nn.functional as F

from fastdecode.ops import experts, route
from fastdecode.quantization.plain import plain
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near, exact
from tests.ops.weights import weight_of

ROUTES = {
    "softmax": (7, dict(choices=2, softmax=True, groups=1, kept_groups=1, normalise=False, scale=1.0)),
    "all": (3, dict(choices=3, softmax=True, groups=1, kept_groups=1, normalise=True, scale=0.5)),
    "grouped": (35, dict(choices=6, softmax=False, groups=5, kept_groups=2, normalise=True, scale=2.5)),
}


def check_route(backend, count, settings):
    logits = backend.random(2, 3, count, scale=2)
    bias = None if settings["softmax"] else backend.random(count, scale=0.2)
    logits[0, 0] = 1.0  # ties
    ids, shares = route.route(logits=logits, bias=bias, **settings, backend=backend.name)
    expected = route.reference(logits=exact(logits), bias=exact(bias), **settings)
    assert ids.cpu().equal(expected[0])
    assert_near(shares, expected[1], FLOAT32)
    ids, _ = route.route(logits=logits * torch.nan, bias=bias, **settings, backend=backend.name)
    assert ids.min() >= 0 and ids.max() < count


@pytest.mark.parametrize("case", ROUTES)
def test_route_matches_float64(backend, case):
    check_route(backend, *ROUTES[case])


def test_route_with_gains_and_an_epsilon(backend):
    (count, settings), logits = ROUTES["grouped"], backend.random(2, 3, 35)
    arguments = dict(logits=logits, bias=None, gains=backend.random(count, dtype=BFLOAT16), eps=0.5, **settings)
    assert_near(route.route(**arguments, backend=backend.name)[1], route.reference(**exact(arguments))[1], FLOAT32)


@pytest.mark.parametrize("case", ROUTES)
def test_a_nan_in_any_rank_is_in_every_share_of_its_token(backend, case):
    count, settings = ROUTES[case]
    choices = settings["choices"]
    logits, bias = backend.random(1, 4, count), backend.random(count, scale=0.2)
    bias[0] = -torch.inf  # rules an expert out, and is no fault
    logits[0, 0, 0] = logits[0, 2, -1] = torch.nan
    for expected in ([True, False, True, False], [True] * 4):
        ids, shares = route.route(logits=logits, bias=bias, **settings, backend=backend.name)
        assert shares[0].isnan().tolist() == [[token] * choices for token in expected]
        assert all(len(set(token) & set(range(count))) == choices for token in ids[0].tolist())
        bias[count // 2] = torch.nan


def make(backend, tokens, gated, packing="plain", dtype=FLOAT32, width=70, inner=21, count=5, choices=2):
    up = weight_of(packing, count * inner * (1 + gated), width, dtype, backend.device)
    down = weight_of(packing, count * width, inner, dtype, backend.device)
    ids = torch.randint(1, count + 1, (1, tokens, choices), dtype=torch.int32, device=backend.device)
    if packing == "plain":
        up.matrix[: up.outputs // count] = down.matrix[:width] = torch.nan  # nobody chooses expert 0: it is never read
    x = backend.random(1, tokens, width, dtype=backend.activations(dtype))
    residual = backend.random(1, tokens, width) if gated else None
    shares = backend.random(1, tokens, choices)
    layers = dict(up=up, down=down, count=count, activation="silu" if gated else "relu2", gated=gated)
    return dict(x=x, ids=ids, shares=shares, residual=residual, **layers)


def check(backend, tokens, gated, packing, dtype, **sizes):
    arguments = make(backend, tokens, gated, packing, dtype, **sizes)
    expected = experts.reference(**exact(arguments))
    assert expected.isfinite().all()
    assert_near(experts.experts(**arguments, backend=backend.name), expected, dtype)


@pytest.mark.parametrize("tokens", [1, 2, 45])
@pytest.mark.parametrize(
    ("gated", "packing", "dtype"),
    [(True, "plain", FLOAT32), (False, "plain", BFLOAT16), (True, "int4", FLOAT32)],
    ids=str,
)
def test_experts_match_float64(backend, tokens, gated, packing, dtype):
    check(backend, tokens, gated, packing, dtype)


@pytest.mark.parametrize("tokens", [1, 2, 45])
@pytest.mark.parametrize(("packing", "dtype"), [("plain", FLOAT32), ("int8", BFLOAT16)], ids=str)
def test_clamped_experts_with_biases(backend, tokens, packing, dtype):
    biases = dict(up_bias=backend.random(5, 42, dtype=dtype), down_bias=backend.random(5, 70, dtype=dtype))
    arguments = make(backend, tokens, True, packing, dtype) | biases | dict(limit=0.8, alpha=1.702)
    assert_near(experts.experts(**arguments, backend=backend.name), experts.reference(**exact(arguments)), dtype)


def test_packed_experts_that_are_read_by_words(backend):
    check(backend, 1, True, "int8", BFLOAT16, width=400, inner=5)


@pytest.mark.parametrize(
    ("tokens", "gated", "packing"), [(40, False, "plain"), (260, True, "plain"), (70, False, "int4")]
)
def test_a_popular_expert_takes_several_tiles(backend, tokens, gated, packing):
    arguments = make(backend, tokens, gated, packing, BFLOAT16, count=20 if tokens < 256 else 4)
    arguments["ids"][:, :, 0] = 2
    arguments["ids"][:, 3:, 1] = 3
    assert_near(experts.experts(**arguments, backend=backend.name), experts.reference(**exact(arguments)), BFLOAT16)


def test_reference_matches_torch():
    x, up, down, shares = (
        torch.randn(shape, dtype=torch.float64) for shape in [(1, 1, 4), (3, 10, 4), (3, 4, 5), (1, 1, 2)]
    )
    hidden = up[[2, 0]] @ x[0, 0]
    expected = shares[0, 0] @ (down[[2, 0]] @ (F.silu(hidden[:, :5]) * hidden[:, 5:])[..., None])[..., 0]
    layers = dict(up=plain(up.flatten(0, 1)), down=plain(down.flatten(0, 1)), count=3, activation="silu", gated=True)
    result = experts.reference(x=x, ids=torch.tensor([[[2, 0]]]), shares=shares, **layers)
    torch.testing.assert_close(result[0, 0], expected)
