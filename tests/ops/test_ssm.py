import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from fastdecode import ops
from fastdecode.ops.ssm import ssm
from tests.ops.backends import (
    BFLOAT16,
    FLOAT32,
    assert_near,
    assert_padding_is_zero,
    each_dtype,
    exact,
    poison_padding,
)
from tests.ops.references import reference_ssm

CASES = {
    "step": dict(tokens=1, heads=4, head_dim=20, size=128, groups=2, counts=[1, 0, 5]),
    "step-14-heads-a-group": dict(tokens=1, heads=28, head_dim=3, size=5, groups=2, counts=[1]),
    "step-width-80": dict(tokens=1, heads=1, head_dim=80, size=100, counts=[-2, 1]),
    "step-per-element": dict(tokens=1, head_dim=19, size=12, per_head=False, slots=[3, -1, 0, 5]),
    "tokens-per-element": dict(tokens=5, head_dim=7, size=9, per_head=False, counts=[5, 2, 0]),
    "scan": dict(tokens=70, heads=4, head_dim=10, size=24, groups=2, counts=[70, 19, 0]),
    "scan-width-80": dict(tokens=3, heads=1, head_dim=80, size=128, counts=[9]),
    "scan-slots": dict(tokens=4, head_dim=5, size=3, slots=[4, 9, 1], extras=False),
    "tokens-long-state": dict(tokens=2, heads=1, head_dim=3, size=300, counts=[2]),
}


def make(
    backend, dtype, tokens, head_dim, size, heads=2, groups=1, counts=None, slots=None, per_head=True, extras=True
):
    batch, kind = len(counts or slots), backend.activations(dtype)
    x, z = (backend.sliced(batch, tokens, heads, head_dim, dtype=kind) for _ in range(2))
    B, C = (backend.sliced(batch, tokens, groups, size, dtype=kind) for _ in range(2))
    channels = 1 if per_head else head_dim
    dt = backend.sliced(batch, tokens, heads, channels, dtype=kind)
    poison_padding(counts, x, z, B, C, dt)
    state = backend.random(5 if slots else batch, heads, head_dim, size)
    A = backend.random(heads, channels, 1 if per_head else size, dtype=dtype) - 1
    D, dt_bias = backend.random(heads, channels, dtype=dtype), backend.random(heads, channels, dtype=dtype) - 2
    return dict(
        x=x,
        state=state,
        dt=dt,
        A=A,
        B=B,
        C=C,
        D=D if extras else None,
        z=z if extras else None,
        dt_bias=dt_bias if extras else None,
        counts=backend.integers(counts),
        slots=backend.integers(slots),
        a_is_log=True,
        softplus=extras,
        dt_min=0.02,
        dt_max=0.6,
    )


def contiguous(arguments):
    return {name: value.contiguous() if torch.is_tensor(value) else value for name, value in arguments.items()}


def check(backend, arguments):
    x, state, wanted = arguments["x"], arguments["state"], exact(arguments)
    result = ssm(**arguments, backend=backend.name)
    assert result.dtype == x.dtype and result.is_contiguous()
    assert_near(result, reference_ssm(**wanted), x.dtype)
    assert_near(state, wanted["state"], state.dtype)
    return result


@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(backend, case, dtype):
    arguments = make(backend, dtype, **CASES[case])
    before = arguments["state"].clone()
    counts = CASES[case].get("counts")
    assert_padding_is_zero(check(backend, arguments), counts)
    idle = [row for row, count in enumerate(counts or []) if count <= 0]
    assert torch.equal(arguments["state"][idle], before[idle])


@pytest.mark.parametrize("aligned", [False, True])
def test_several_chunks_of_a_long_state(backend, aligned):
    """Aligned inputs take longer chunks, and on a GPU other machine code."""
    arguments = make(backend, BFLOAT16, 140, 48, 128, counts=[131])
    check(backend, contiguous(arguments) if aligned else arguments)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_half_precision_state(backend, tokens):
    arguments = make(backend, BFLOAT16, tokens, 6, 10, counts=[tokens])
    arguments["state"] = arguments["state"].bfloat16()
    wanted = exact(arguments)
    assert_near(ssm(**arguments, backend=backend.name), reference_ssm(**wanted), BFLOAT16)
    assert_near(arguments["state"], wanted["state"], BFLOAT16)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("dt", [-14.0, 100.0])
def test_extreme_step_sizes(backend, tokens, dt):
    arguments = make(backend, FLOAT32, tokens, 4, 8, counts=[tokens])
    arguments["state"].zero_()
    arguments["dt"].fill_(dt)
    check(backend, arguments | {"dt_min": 0.0, "dt_max": math.inf})


def naive(x, state, dt, A, B, C, D, z, dt_bias):
    """Mamba2's recurrence, one head and token at a time. dt: (batch, T, heads). A, D, dt_bias: (heads,)."""
    x, state, dt, A, B, C, D, z, dt_bias = exact([x, state, dt, A, B, C, D, z, dt_bias])
    y = torch.zeros_like(x)
    for row, token, head in itertools.product(*map(range, x.shape[:3])):
        group = head * B.shape[2] // x.shape[2]
        step = math.log1p(math.exp(dt[row, token, head] + dt_bias[head]))
        state[row, head] *= math.exp(step * A[head])
        state[row, head] += step * torch.outer(x[row, token, head], B[row, token, group])
        y[row, token, head] = state[row, head] @ C[row, token, group] + D[head] * x[row, token, head]
    return y * F.silu(z), state


def test_a_scan_then_an_update_match_the_recurrence(backend):
    shapes = [(2, 6, 4, 3), (2, 4, 3, 5), (2, 6, 4), (4,), (2, 6, 2, 5), (2, 6, 2, 5), (4,), (2, 6, 4, 3), (4,)]
    x, initial, dt, A, B, C, D, z, dt_bias = (backend.random(*shape) for shape in shapes)
    A = -A.exp()
    expected, final = naive(x, initial, dt, A, B, C, D, z, dt_bias)
    options = dict(dt_softplus=True, backend=backend.name)
    prompt = (x[:, :5], dt[:, :5], A, B[:, :5], C[:, :5], 128, D, z[:, :5], dt_bias, initial)
    y, state = ops.mamba_chunk_scan_combined(*prompt, return_final_states=True, **options)
    assert_near(y, expected[:, :5], FLOAT32)
    step, D, dt_bias = (tensor[..., None].expand(*tensor.shape, 3) for tensor in (dt[:, 5], D, dt_bias))
    A = A[:, None, None].expand(4, 3, 5)
    y = ops.selective_state_update(state, x[:, 5], step, A, B[:, 5], C[:, 5], D, z[:, 5], dt_bias, **options)
    assert_near(y, expected[:, 5], FLOAT32)
    assert_near(state, final, FLOAT32)


def test_an_update_without_heads_at_given_slots(backend):
    state, x, dt, A, B, C = (backend.random(*s) for s in [(3, 6, 4), (2, 6), (2, 6), (6, 4), (2, 4), (2, 4)])
    final = exact(state)
    final[2] = final[2] * (exact(dt)[0, :, None] * exact(A)).exp() + torch.outer(exact(dt * x)[0], exact(B)[0])
    slots = torch.tensor([2, -1], device=backend.device)
    y = ops.selective_state_update(state, x, dt, A, B, C, state_batch_indices=slots, backend=backend.name)
    assert_near(y, torch.stack([final[2] @ exact(C)[0], torch.zeros(6)]), FLOAT32)
    assert_near(state, final, FLOAT32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 4, 5)}, ValueError, r"x must have shape \(2, 4, 3\), got \(2, 4, 5\)"),
        ({"A": torch.ones(4, 3, 6)}, ValueError, r"A must have shape \(4, 3, 5\), got \(4, 3, 6\)"),
        ({"B": torch.ones(2, 3, 5), "C": torch.ones(2, 3, 5)}, ValueError, "3 groups .* must divide the 4 heads"),
        ({"state_batch_indices": torch.ones(2)}, TypeError, "torch.int32 or torch.int64, got torch.float32"),
        ({"dt": torch.ones(2, 4, 3, device="meta")}, ValueError, "dt must be on cpu, got meta"),
    ],
)
def test_bad_arguments(change, error, message):
    shapes = {"state": (2, 4, 3, 5), "x": (2, 4, 3), "dt": (2, 4, 3), "A": (4, 3, 5), "B": (2, 2, 5), "C": (2, 2, 5)}
    with pytest.raises(error, match=message):
        ops.selective_state_update(**{**{name: torch.ones(shape) for name, shape in shapes.items()}, **change})


def test_a_reversed_dt_limit_is_refused():
    x = torch.ones(1, 2, 1, 1)
    with pytest.raises(ValueError, match=r"dt_limit must be \(least, most\), got \(2.0, 1.0\)"):
        ops.mamba_chunk_scan_combined(x, x[..., 0], -torch.ones(1), x, x, 8, dt_limit=(2.0, 1.0))
