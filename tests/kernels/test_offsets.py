"""Offsets past 2³¹ elements. The buffers are sparse files, so only the pages that are touched take any room."""

import math

import pytest
import torch

from fastdecode.kernels import attention, common, conv, linear_fused, norm, ssm
from tests.ops import test_attention, test_conv, test_norm, test_ssm
from tests.ops.backends import BFLOAT16, assert_near, exact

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
    arguments = (x, gate, triton_backend.random(8), None, 1e-5, 1, False)
    assert_near(norm.norm(*arguments), test_norm.reference(*exact(arguments)), BFLOAT16)


@pytest.mark.parametrize("axis", [0, 1])
def test_conv_reaches_far(triton_backend, huge, axis):
    x, state = (spread(huge, triton_backend.random(3, 3, 8), axis) for _ in range(2))
    arguments = (x, state, triton_backend.random(8, 4), None, None, True)
    wanted = exact(arguments)
    assert_near(conv.conv(*arguments), test_conv.reference(*wanted), BFLOAT16)
    assert torch.equal(exact(state), wanted[1])


@pytest.mark.parametrize(("tokens", "axis"), [(1, 0), (3, 1)])
def test_ssm_reaches_far(triton_backend, huge, tokens, axis):
    arguments = test_ssm.make(triton_backend, BFLOAT16, tokens, head_dim=4, size=8, slots=[0, 1, 2])
    for index in (0, 2, 4, 5, 7):
        arguments[index] = spread(huge, arguments[index], axis)
    arguments[1] = arguments[1].bfloat16()
    wanted = exact(arguments)
    first = 2**31 // 64
    state = huge(first + 5, 2, 4, 8)
    state[first:] = arguments[1]
    arguments[1], arguments[10] = state, arguments[10] + first
    assert_near(ssm.ssm(*arguments), test_ssm.reference(*wanted), BFLOAT16)
    assert_near(state[first:], wanted[1], BFLOAT16)


@pytest.mark.parametrize(("tokens", "axis"), [(1, 0), (3, 1)])
def test_attention_reaches_far(triton_backend, huge, tokens, axis):
    arguments = test_attention.make(triton_backend, BFLOAT16, tokens, [5, 5, 5], capacity=8, half=12, window=6)
    arguments[:3] = [spread(huge, tensor, axis) for tensor in arguments[:3]]
    wanted = exact(arguments)
    capacity = FAR // 24
    for index in (3, 4):
        cache = huge(3, 1, capacity, 24)
        cache[:, :, -8:] = arguments[index]
        arguments[index] = cache
    arguments[5] += capacity - 8
    assert_near(attention.attention(*arguments), test_attention.reference(*wanted), BFLOAT16)
    for index in (3, 4):
        assert_near(arguments[index][:, :, -8:], wanted[index], BFLOAT16)


@pytest.mark.parametrize("rows", [1, 2])
def test_the_last_rows_of_a_large_weight(triton_backend, huge, rows):
    """Only the last program of the launch is run."""
    if triton_backend.device == "cuda":
        pytest.skip("only the interpreter can run a single program")
    from triton.runtime import interpreter

    width, size = 64, 2**31 // 64 + 16
    weight, out, x = huge(size, width), huge(rows, size), triton_backend.random(rows, width, dtype=BFLOAT16)
    weight[-16:] = triton_backend.random(16, width)
    with pytest.MonkeyPatch.context() as patch:
        last = (size // 16 - 1, 0, 0)
        patch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", lambda self, *_: setattr(self, "grid_idx", last))
        linear_fused.linear_fused[(1,)](
            *(out, x, (weight,), *[None] * 9, width),
            *(
                (size,),
                size,
                rows,
                1,
                0.0,
                1,
                width,
                "none",
                False,
                1.0,
                0.0,
                "plain",
                common.DTYPES[BFLOAT16],
                0,
                1,
                1,
            ),
            *(0, "none", False, True, rows, 16, width, 1),
        )
    assert_near(out[:, -16:], exact(x) @ exact(weight[-16:]).T, BFLOAT16)
