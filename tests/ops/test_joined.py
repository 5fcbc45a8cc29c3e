"""The ops that run two others as one launch, held to those two in float64."""

import pytest
import torch

from fastdecode.ops.joined import linear_conv, norm_and_logits
from tests.ops.backends import BFLOAT16, FLOAT32, INTERPRETED, assert_near, exact
from tests.ops.references import reference_conv, reference_linear, reference_norm
from tests.ops.weights import weight_of

pytestmark = pytest.mark.parametrize(
    "backend",
    [
        "reference",
        pytest.param("triton", marks=INTERPRETED),
        pytest.param("triton-reversed", marks=INTERPRETED),
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)

WINDOWS = {  # packing, dtype, width, taps, the row's slot and count
    "plain": ("plain", FLOAT32, 70, 4, 2, 1),
    "three-taps": ("plain", FLOAT32, 70, 3, None, None),
    "long-rows": ("plain", BFLOAT16, 4096, 4, 0, 1),
    "by-words": ("int4", FLOAT32, 1024, 4, 1, 1),
    "by-values": ("int8", FLOAT32, 192, 2, 1, 1),
    "skipped": ("plain", FLOAT32, 70, 4, -1, 1),
    "padding": ("plain", FLOAT32, 70, 4, 2, 0),
}


@pytest.mark.parametrize("case", WINDOWS)
def test_linear_conv(backend, case):
    packing, dtype, width, taps, slot, count = WINDOWS[case]
    first, channels = 5, 13
    projection = dict(x=backend.random(1, 1, width), norm_weight=backend.random(width, dtype=dtype), eps=0.1)
    weight = weight_of(packing, first + channels + 3, width, dtype, backend.device)
    state = backend.random(1 if slot is None else 3, taps, channels)
    conv_weight = backend.random(channels, taps, dtype=dtype)
    bias = None if slot is None else backend.random(channels, dtype=dtype)
    counts, slots = (backend.integers(None if each is None else [each]) for each in (count, slot))

    expected, new_state = (
        reference_linear(**exact(projection), weights=[exact(weight)], dtype=torch.float64),
        exact(state),
    )
    inputs = expected[:, :, first : first + channels]
    convolution = exact(dict(weight=conv_weight, bias=bias, counts=counts, slots=slots))
    inputs.copy_(reference_conv(x=inputs, state=new_state, **convolution, silu=True))

    window = dict(state=state, conv_weight=conv_weight, conv_bias=bias, first=first, counts=counts, slots=slots)
    assert_near(linear_conv(**projection, weight=weight, dtype=dtype, **window, backend=backend.name), expected, dtype)
    assert_near(state, new_state, dtype)


@pytest.mark.parametrize(("rows", "width", "dtype"), [((1, 1), 4200, BFLOAT16), ((3, 2), 1100, FLOAT32)], ids=str)
def test_norm_and_logits(backend, rows, width, dtype):
    x, scales, weight = backend.sliced(*rows, width), backend.random(width), backend.random(7, width, dtype=dtype)
    expected = reference_norm(x=exact(x), eps=0.1, weight=exact(scales), offset=1.0)
    normed, logits = norm_and_logits(
        x=x, norm_weight=scales, eps=0.1, offset=1.0, weight=weight, dtype=dtype, backend=backend.name
    )
    assert (normed.dtype, logits.dtype) == (dtype, FLOAT32)
    assert_near(normed, expected, dtype)
    assert_near(logits, expected @ exact(weight).T, FLOAT32)
