"""A few input channels are far larger than the rest, as in real models. The others must keep their precision."""

import pytest
import torch
import torch.nn.functional as F

from fastdecode.ops.experts import experts
from fastdecode.ops.linear import linear
from fastdecode.quantization import affine, grouped
from tests.ops.backends import BFLOAT16, FLOAT16, FLOAT32, assert_near, exact
from tests.ops.weights import reordered, weight_of

INTEGERS = ["int8", "int4", "int4_64", "zero4/32", "zero4/128", "zero8/row", "fp4"]
WIDTH = 600
CHANNELS = [0, 37, 38, 255, 517, 599]


def deaf_weight(name, outputs, device):
    """A random weight that is 0 in CHANNELS, which is the hardest case: nothing hides the error of the other inputs."""
    weight = weight_of(name, outputs, WIDTH)
    bits, codes = 8 if "8" in name.partition("/")[0] else 4, weight["codes"]
    zero = 0 if name == "fp4" else 1 << bits - 1
    if name in affine.BY_NAME:
        weight["scales"][..., 1] = -zero * weight["scales"][..., 0]
    elif name != "fp4":
        weight["scales"].copy_(grouped.with_zeros(weight["scales"], zero))
    for column in CHANNELS:
        byte, shift = divmod(column * bits, 8)
        codes[:, byte] = codes[:, byte] & (255 ^ (1 << bits) - 1 << shift) | zero << shift
    assert not weight.dequantize()[:, CHANNELS].any()
    return weight.map(lambda tensor: tensor.to(device))


def inputs(backend, tokens, dtype):
    x = backend.random(1, tokens, WIDTH)
    x[..., CHANNELS] *= torch.tensor([100, 1000, 300, 100, 1000, 300], device=x.device)
    return x.to(backend.activations(dtype))


def error(actual, expected):
    return float((exact(actual) - expected).norm() / expected.norm())


def stock_linear(x, weight, dtype):
    return F.linear(exact(x.to(dtype)), exact(weight.to(dtype))).to(dtype)


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", INTEGERS)
def test_a_projection_is_within_three_times_stocks_error(backend, name, dtype, tokens):
    if backend.name == "triton" and backend.device == "cpu" and (dtype != BFLOAT16 or tokens == 5):
        pytest.skip("the interpreter is slow, and Triton rounds no input to an integer")
    weight, x = deaf_weight(name, 50, backend.device), inputs(backend, tokens, dtype)
    expected = exact(x) @ exact(weight.dequantize()).T
    result = linear(x=x, weights=[weight], dtype=x.dtype, coarse=dtype == BFLOAT16, backend=backend.name)
    assert error(result, expected) < 3 * error(stock_linear(x, weight.dequantize(), dtype), expected)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("name", ["int4", "zero4/128"])
def test_experts_are_within_three_times_stocks_error(backend, name, tokens):
    up, down = deaf_weight(name, 2 * 64, backend.device), weight_of(name, 2 * WIDTH, 64, device=backend.device)
    x, ids = inputs(backend, tokens, BFLOAT16), backend.integers([[[0, 1]] * tokens])
    arguments = dict(x=x, ids=ids, shares=torch.ones_like(ids, dtype=FLOAT32), up=up, down=down, count=2)
    result = experts(**arguments, activation="none", gated=False, coarse=True, backend=backend.name)
    pairs = list(zip(up.dequantize().chunk(2), down.dequantize().chunk(2), strict=True))
    expected = sum(exact(x) @ exact(first).T @ exact(second).T for first, second in pairs)
    stock = sum(stock_linear(stock_linear(x, first, BFLOAT16), second, BFLOAT16) for first, second in pairs)
    assert error(result, expected) < 3 * error(stock, expected)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("name", INTEGERS)
def test_each_tokens_outliers_are_multiplied_by_their_own_weights(backend, name, tokens):
    if backend.name != "native":
        pytest.skip("only the C++ kernels treat outliers apart")
    weight = weight_of(name, 50, WIDTH)
    weight = reordered(weight) if name == "zero4/32" else weight
    x = torch.randint(-1, 2, (1, tokens, WIDTH)).float()  # rounding these changes nothing
    x.scatter_(2, torch.randint(WIDTH, (1, tokens, 9)), 1100 + 100 * torch.randn(1, tokens, 9).abs())
    result = linear(x=x, weights=[weight], dtype=FLOAT32, coarse=True, backend="native")
    assert_near(result, exact(x) @ exact(weight.dequantize()).T, BFLOAT16 if backend.variant == "amx" else FLOAT32)
