"""The choice of experts, and their layers."""

import pytest
import torch
import torch.nn.functional as F

from fastdecode.ops import experts, route
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near, exact, exact_weights
from tests.ops.test_packing import weight_of

ROUTES = {  # experts, choices, softmax, groups, kept groups, normalise, scale
    "softmax": (7, 2, True, 1, 1, False, 1.0),
    "all": (3, 3, True, 1, 1, True, 0.5),
    "grouped": (35, 6, False, 5, 2, True, 2.5),
}


def check_route(backend, count, *settings):
    logits, bias = backend.random(2, 3, count, scale=2), None if settings[1] else backend.random(count, scale=0.2)
    logits[0, 0] = 1.0  # ties
    ids, shares = route.route(logits, bias, *settings, backend.name)
    expected = route.reference(*exact([logits, bias]), *settings)
    assert ids.cpu().equal(expected[0])
    assert_near(shares, expected[1], FLOAT32)
    ids, _ = route.route(logits * torch.nan, bias, *settings, backend.name)
    assert ids.min() >= 0 and ids.max() < count


@pytest.mark.parametrize("case", ROUTES)
def test_route_matches_float64(backend, case):
    check_route(backend, *ROUTES[case])


@pytest.mark.parametrize("case", ROUTES)
def test_a_nan_in_any_rank_is_in_every_share_of_its_token(backend, case):
    count, choices, *settings = ROUTES[case]
    logits, bias = backend.random(1, 4, count), backend.random(count, scale=0.2)
    bias[0] = -torch.inf  # rules an expert out, and is no fault
    logits[0, 0, 0] = logits[0, 2, -1] = torch.nan
    for expected in ([True, False, True, False], [True] * 4):
        ids, shares = route.route(logits, bias, choices, *settings, backend.name)
        assert shares[0].isnan().tolist() == [[token] * choices for token in expected]
        assert all(len(set(token) & set(range(count))) == choices for token in ids[0].tolist())
        bias[count // 2] = torch.nan


def make(backend, tokens, gated, packing="plain", dtype=FLOAT32, width=70, inner=21, count=5, choices=2):
    up, up_tables = weight_of(packing, count * inner * (1 + gated), width, dtype, backend.device)
    down, down_tables = weight_of(packing, count * width, inner, dtype, backend.device)
    ids = torch.randint(1, count + 1, (1, tokens, choices), dtype=torch.int32, device=backend.device)
    if packing == "plain":
        up[: len(up) // count] = down[:width] = torch.nan  # nobody chooses expert 0, so it must not be read
    x = backend.random(1, tokens, width, dtype=backend.activations(dtype))
    residual = backend.random(1, tokens, width) if gated else None
    shares = backend.random(1, tokens, choices)
    arguments = [x, ids, shares, up, down, count, "silu" if gated else "relu2", gated, residual]
    return arguments, up_tables + down_tables


def check(backend, tokens, gated, packing, dtype, **sizes):
    arguments, tables = make(backend, tokens, gated, packing, dtype, **sizes)
    expected = experts.reference(*exact(arguments), exact_weights(tables), packing)
    assert expected.isfinite().all()
    assert_near(experts.experts(*arguments, backend.name, tables, packing), expected, dtype)


@pytest.mark.parametrize("tokens", [1, 2, 45])
@pytest.mark.parametrize(
    ("gated", "packing", "dtype"),
    [(True, "plain", FLOAT32), (False, "plain", BFLOAT16), (True, "int4", FLOAT32)],
    ids=str,
)
def test_experts_match_float64(backend, tokens, gated, packing, dtype):
    check(backend, tokens, gated, packing, dtype)


def test_reference_matches_torch():
    x, up, down, shares = (
        torch.randn(shape, dtype=torch.float64) for shape in [(1, 1, 4), (3, 10, 4), (3, 4, 5), (1, 1, 2)]
    )
    hidden = up[[2, 0]] @ x[0, 0]
    expected = shares[0, 0] @ (down[[2, 0]] @ (F.silu(hidden[:, :5]) * hidden[:, 5:])[..., None])[..., 0]
    result = experts.reference(
        x, torch.tensor([[[2, 0]]]), shares, up.flatten(0, 1), down.flatten(0, 1), 3, "silu", True, None
    )
    torch.testing.assert_close(result[0, 0], expected)
