"""Offsets past 2³¹ elements. The buffers are sparse files, so only the pages that are touched take any room."""

import math

import pytest
import torch

from fastdecode.kernels import delta, linear, linear_layer
from fastdecode.quantization.plain import plain
from tests.ops import test_attention, test_attention_pages, test_delta, test_ssm
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near, exact
from tests.ops.references import reference_attention, reference_conv, reference_delta, reference_norm, reference_ssm
from tests.rehearsal.wrappers import triton_attention, triton_conv, triton_delta, triton_norm, triton_ssm

FAR = 2**30 + 64  # fits 32 bits, and twice it doesn't


@pytest.fixture
def huge(triton_backend, tmp_path):
    paths = []

    def allocate(*shape):
        if triton_backend.device == "cuda":
            if torch.cuda.get_device_properties(0).total_memory < 38 << 30:
                pytest.skip("needs 40 GB on the card")
            return torch.empty(shape, dtype=BFLOAT16, device="cuda")
        paths.append(tmp_path / f"sparse-{len(paths)}")
        with paths[-1].open("wb") as file:
            file.truncate(2 * math.prod(shape))
        return torch.from_file(str(paths[-1]), shared=True, size=math.prod(shape), dtype=BFLOAT16).view(shape)

    yield allocate
    for path in paths:
        path.unlink()


def spread(huge, tensor, axis):
    """The same values, with FAR elements between the three entries of `axis`."""
    moved = tensor.movedim(axis, 0)
    return huge(3, FAR)[:, : moved[0].numel()].view(moved.shape).copy_(moved).movedim(0, axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_norm_reaches_far(triton_backend, huge, axis):
    x, gate = (spread(huge, triton_backend.random(3, 3, 8), axis) for _ in range(2))
    arguments = dict(x=x, gate=gate, weight=triton_backend.random(8), eps=1e-5)
    assert_near(triton_norm(**arguments), reference_norm(**exact(arguments)), BFLOAT16)


@pytest.mark.parametrize("axis", [0, 1])
def test_conv_reaches_far(triton_backend, huge, axis):
    x, state = (spread(huge, triton_backend.random(3, 3, 8), axis) for _ in range(2))
    weight, slots = triton_backend.random(8, 4), triton_backend.integers([2, 0, 1])
    arguments = dict(x=x, state=state, weight=weight, bias=None, counts=None, slots=slots, silu=True)
    wanted = exact(arguments)
    assert_near(triton_conv(**arguments), reference_conv(**wanted), BFLOAT16)
    assert torch.equal(exact(state), wanted["state"])


@pytest.mark.parametrize(("tokens", "axis"), [(1, 0), (3, 1)])
def test_ssm_reaches_far(triton_backend, huge, tokens, axis):
    arguments = test_ssm.make(triton_backend, BFLOAT16, tokens, head_dim=4, size=8, slots=[0, 1, 2])
    for name in ("x", "dt", "B", "C", "z"):
        arguments[name] = spread(huge, arguments[name], axis)
    arguments["state"] = arguments["state"].bfloat16()
    wanted = exact(arguments)
    first = 2**31 // 64
    state = huge(first + 5, 2, 4, 8)
    state[first:] = arguments["state"]
    arguments |= {"state": state, "slots": arguments["slots"] + first}
    assert_near(triton_ssm(**arguments), reference_ssm(**wanted), BFLOAT16)
    assert_near(state[first:], wanted["state"], BFLOAT16)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_delta_scan_reaches_far(triton_backend, huge, monkeypatch, axis):
    monkeypatch.setattr(delta, "SHORTEST_SCAN", 3)
    arguments = test_delta.make(triton_backend, BFLOAT16, 3, 1, 1, 8, 8, [3, 3, 3])
    arguments |= {name: spread(huge, arguments[name], axis) for name in ("v", "q", "k", "a", "b")}
    wanted = exact(arguments)
    first = 2**31 // 64
    state = huge(first + 3, 1, 8, 16).view(FLOAT32)
    state[first:] = arguments["state"]
    arguments |= {"state": state, "slots": triton_backend.integers([0, 1, 2]) + first}
    assert_near(triton_delta(**arguments), reference_delta(**wanted), BFLOAT16)
    assert_near(state[first:], wanted["state"], FLOAT32)


@pytest.mark.parametrize(("tokens", "axis"), [(1, 0), (3, 1)])
def test_attention_reaches_far(triton_backend, huge, tokens, axis):
    arguments = test_attention.make(triton_backend, BFLOAT16, tokens, [5, 5, 5], capacity=8, half=12, window=6)
    arguments |= {name: spread(huge, arguments[name], axis) for name in ("q", "k", "v")}
    wanted = test_attention.in_float64(arguments)
    capacity = FAR // 24
    for name in test_attention.CACHES:
        cache = huge(3, 1, capacity, 24)
        cache[:, :, -8:] = arguments[name]
        arguments[name] = cache
    arguments["lengths"] += capacity - 8
    assert_near(triton_attention(**arguments), reference_attention(**wanted), BFLOAT16)
    for name in test_attention.CACHES:
        assert_near(arguments[name][:, :, -8:], wanted[name], BFLOAT16)


@pytest.mark.parametrize("page_size", [16, 32], ids=["two-pages-a-row", "one-page-a-row"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_attention_reaches_far_pages(triton_backend, huge, tokens, page_size):
    """With heads of one channel, even the offset that counts keys is past 2³¹."""
    case = dict(tokens=tokens, lengths=[20, 15], capacity=32, kv_heads=2, head_dim=1)
    arguments = test_attention_pages.in_pages(
        *test_attention_pages.make_case(triton_backend, BFLOAT16, page_size, **case)
    )
    wanted = test_attention.in_float64(arguments)
    first = 2**31 // (2 * page_size)
    for name in test_attention.CACHES:
        pool = huge(first + len(arguments[name]), 2, page_size, 1)
        pool[first:] = arguments[name]
        arguments[name] = pool
    arguments["pages"] += first
    assert_near(triton_attention(**arguments), reference_attention(**wanted), BFLOAT16)
    for name in test_attention.CACHES:
        assert_near(arguments[name][first:], wanted[name], BFLOAT16)


@pytest.mark.parametrize("rows", [1, 2])
def test_the_last_rows_of_a_large_weight(triton_backend, huge, rows):
    """Only the last program of the launch is run."""
    if triton_backend.device == "cuda":
        pytest.skip("only the interpreter can run a single program")
    from triton.runtime import interpreter

    width, size = 64, 2**31 // 64 + 16
    weight, out, x = huge(size, width), huge(rows, size), triton_backend.random(rows, width, dtype=BFLOAT16)
    weight[-16:] = triton_backend.random(16, width)
    layer = linear_layer.Layer(x=x, weights=[plain(weight)], dtype=BFLOAT16, operand=BFLOAT16)
    tiling = linear.Tiling(outputs=16, inputs=width, warps=4, stages=1)
    with pytest.MonkeyPatch.context() as patch:
        last = (size // 16 - 1, 0, 0)
        patch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", lambda self, *_: setattr(self, "grid_idx", last))
        patch.setattr(linear, "launch", lambda kernel, grid, early: kernel[(1,)])
        linear._fused(out=out, x=x[None], layer=layer, tiling=tiling)
    assert_near(out[:, -16:], exact(x) @ exact(weight[-16:]).T, BFLOAT16)
