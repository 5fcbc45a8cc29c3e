"""The Triton paths of linear for a batch: joined weights, split columns, unpacking, and a router's few outputs."""

import pytest
import torch

from fastdecode.kernels import common
from fastdecode.kernels import linear as kernels
from fastdecode.ops.linear import linear
from fastdecode.ops.pointwise import copy
from tests.ops import test_linear
from tests.ops.backends import BFLOAT16, FLOAT16, FLOAT32, INTERPRETED, assert_near, exact
from tests.ops.references import reference_linear
from tests.ops.weights import PACKED, weight_of
from tests.rehearsal.compiler import LIBRARY, counting

pytestmark = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("triton", marks=INTERPRETED),
        pytest.param("triton-reversed", marks=INTERPRETED),
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)

WHOLE, SPLIT = ["linear_tiles"], ["linear_tiles", "linear_epilogue"]
UNPACKED = ["unpack_tiles", LIBRARY]
GATED = dict(gated=True, activation="silu", bias=True, residual=True)
CASES = {  # packing, dtype, rows, width, sizes, multiprocessors, the launches, and the rest of the layer
    "joined": ("plain", BFLOAT16, 64, 200, [70, 1, 33], 1, WHOLE, {}),
    "joined-short": ("plain", FLOAT16, 17, 200, [40, 9], 8, WHOLE, dict(bias=True)),
    "joined-gated": ("plain", BFLOAT16, 33, 130, [70, 70], 1, WHOLE, GATED),
    "joined-split": ("plain", BFLOAT16, 20, 2100, [5, 9], 8, SPLIT, dict(bias=True, residual=True)),
    "packed-row-tiles": ("int4", BFLOAT16, 130, 100, [70, 3], 1, WHOLE, dict(bias=True, activation="relu2")),
    "packed-gated": ("table4", BFLOAT16, 17, 128, [40, 40], 1, WHOLE, GATED),
    "split": ("int8", FLOAT32, 17, 440, [33], 8, SPLIT, dict(residual=True)),
    "split-joined": ("int4", BFLOAT16, 40, 320, [70, 1, 9], 8, SPLIT, dict(bias=True)),
    "split-gated": ("nested4", FLOAT32, 17, 320, [9, 9], 8, SPLIT, GATED),
    "unpacked-joined": ("int4", BFLOAT16, 257, 300, [17, 3], 8, 2 * UNPACKED, {}),
    **{f"unpacked-{packing}": (packing, FLOAT32, 257, 320, [18], 8, UNPACKED, {}) for packing in PACKED},
    "router": ("plain", FLOAT32, 3, 1100, [7], 8, ["linear_narrow"], {}),
}


def check(backend, monkeypatch, arguments, precision, processors, launches, target="sm_80"):
    with counting(target) as found, monkeypatch.context() as patch:
        patch.setattr(common, "processors", lambda device: processors)
        linear(**arguments, backend=backend.name)
    assert [launch.kernel for launch in found] == launches
    monkeypatch.setattr(common, "processors", lambda device: processors)
    monkeypatch.setattr(common, "is_hopper", lambda device: target == "sm_90")
    test_linear.check(backend, arguments, precision)


@pytest.mark.parametrize("case", CASES)
def test_matches_float64(backend, monkeypatch, case):
    packing, dtype, rows, width, sizes, processors, launches, rest = CASES[case]
    arguments = test_linear.make(backend, (rows, 1), dtype, width, sizes, **rest)
    arguments["x"] = backend.sliced(rows, 1, width, dtype=dtype)
    arguments["weights"] = [weight_of(packing, size, width, dtype, backend.device) for size in sizes]
    check(backend, monkeypatch, arguments, dtype, processors, launches)


@pytest.mark.parametrize(("packing", "launches"), [("plain", WHOLE), ("int4", SPLIT)])
def test_one_weight_holds_the_gate_and_what_it_multiplies(backend, monkeypatch, packing, launches):
    arguments = dict(
        x=backend.random(2, 9, 256, dtype=BFLOAT16),
        weights=[weight_of(packing, 38, 256, BFLOAT16, backend.device)],
        biases=[backend.random(2, 9, 38)],
        activation="silu",
        gated=True,
        dtype=torch.float32,
    )
    check(backend, monkeypatch, arguments, BFLOAT16, 4, launches)


def test_sm_90_adds_a_batchs_residual_in_its_product(backend, monkeypatch):
    arguments = test_linear.make(backend, (33, 1), BFLOAT16, 300, [40], residual=True)
    check(backend, monkeypatch, arguments, BFLOAT16, 4, WHOLE, "sm_90")


@pytest.mark.parametrize("constant", [False, True])
def test_the_first_tile_may_be_loaded_on_either_side_of_the_wait(backend, monkeypatch, constant):
    monkeypatch.setattr(kernels, "weights_are_constant", lambda: asked.append(1) or constant)
    arguments, asked = test_linear.make(backend, (1, 1), BFLOAT16, 8192, [9, 5], groups=2, residual=True), []
    check(backend, monkeypatch, arguments, BFLOAT16, 4, ["linear_fused"], "sm_90")
    assert asked


@pytest.mark.parametrize("sizes", [[19], [9, 14]], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [(2, 3), (3, 7), (2, 35)], ids=str)
def test_aligned_results_have_the_same_values_and_can_be_copied(backend, rows, sizes, bias):
    arguments = test_linear.make(backend, rows, BFLOAT16, 40, sizes, groups=1, bias=bias)
    result = linear(**arguments, aligned=True, backend=backend.name)
    assert result.stride() == (32 * rows[1], 32, 1)
    assert_near(result, reference_linear(**exact(arguments) | {"dtype": torch.float64}), BFLOAT16)
    kept = result.new_empty_strided(result.shape, result.stride())
    copy(kept, result, backend.name)
    assert kept.equal(result)
