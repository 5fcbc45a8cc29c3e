"""Makes a backend's inputs, and compares its results with float64."""

import importlib.util
import os
from dataclasses import dataclass

import pytest
import torch

from fastdecode.quantization.weight import Weight

FLOAT32, BFLOAT16, FLOAT16 = DTYPES = (torch.float32, torch.bfloat16, torch.float16)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])

_HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = pytest.mark.skipif(
    not _HAS_TRITON or os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter"
)

# Of the largest expected value. A half-precision op rounds its operands and its result, by half an epsilon each.
TOLERANCE = {FLOAT32: 2e-5, BFLOAT16: 1.5 * 2**-7, FLOAT16: 1.5 * 2**-10}


@dataclass
class Backend:
    name: str
    device: str
    variant: str = ""

    def activations(self, dtype):
        """The dtype of the activations of a model in `dtype`."""
        return FLOAT32 if self.name == "native" else dtype

    def random(self, *shape, dtype=FLOAT32, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, dtype)

    def sliced(self, *shape, dtype=FLOAT32):
        """Random (batch, T, ...) values that are a slice of a wider projection, with NaN on either side."""
        values = self.random(*shape, dtype=dtype).flatten(2)
        whole = torch.nn.functional.pad(values, (3, 2), value=torch.nan)
        return whole[:, :, 3:-2].unflatten(2, shape[2:])

    def integers(self, values):
        return None if values is None else torch.tensor(values, dtype=torch.int32, device=self.device)


def exact(value):
    """A copy of an op's arguments on the CPU, with the floats in float64."""
    if isinstance(value, Weight):  # a packed one is exact in its own dtypes
        return value.map(torch.Tensor.cpu if value.packed else exact)
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [exact(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.to("cpu", torch.float64 if value.is_floating_point() else value.dtype, copy=True)
    return value


def poison_padding(counts, *tensors):
    for tensor in tensors:
        for row, count in enumerate(counts or []):
            tensor[row, max(count, 0) :] = torch.nan


def assert_near(actual, expected, dtype):
    """NaN must be in the same places, and the rest within `dtype`'s tolerance."""
    allowed = TOLERANCE[dtype] * float(expected.nan_to_num().abs().max())
    torch.testing.assert_close(exact(actual), exact(expected), rtol=0, atol=allowed, equal_nan=True)


def assert_padding_is_zero(result, counts):
    for row, count in enumerate(counts or []):
        assert not result[row, max(count, 0) :].any()
