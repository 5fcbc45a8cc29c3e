"""What the wrappers of linear and experts do around their matrix products."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastdecode.kernels.experts import segments_of
from fastdecode.quantization.plain import plain
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near
from tests.rehearsal.compiler import LIBRARY, counting
from tests.rehearsal.wrappers import triton_experts, triton_linear


class LooseOps(TorchDispatchMode):
    """Lists the torch ops that are neither views nor allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name())
        return op(*args, **kwargs or {})


def project(x, weight):
    return triton_linear(x=x, weights=[plain(weight)], dtype=FLOAT32)


@pytest.mark.parametrize(("pairs", "count"), [(1, 1), (7, 12), (1024, 3), (2500, 9)])
def test_segments_are_those_of_a_stable_sort(triton_backend, pairs, count):
    ids = torch.randint(-1, count + 1, (pairs,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    ids[ids == 1] = 2  # an expert that nobody chooses, and a popular one
    places, ends = segments_of(ids.to(triton_backend.device), count)
    clamped = ids.clamp(0, count - 1)
    assert places.cpu().equal(clamped.sort(stable=True).indices)
    assert ends.tolist() == clamped.bincount(minlength=count).cumsum(0).tolist()


@pytest.mark.parametrize("rows", [(20, 1), (1, 20), (3, 7)], ids=str)
def test_many_strided_rows_are_rounded_to_the_weights_dtype(triton_backend, rows):
    x, weight = triton_backend.random(*rows, 700)[:, :, 3:603], triton_backend.random(5, 600, dtype=BFLOAT16)
    assert_near(project(x, weight), x.bfloat16().cpu().double() @ weight.cpu().double().T, FLOAT32)


@pytest.mark.parametrize(("dtype", "before"), [(FLOAT32, ["join_rows"]), (BFLOAT16, [])], ids=str)
def test_a_projection_of_many_rows_leaves_only_its_product_to_torch(dtype, before):
    x, weight = torch.empty(4, 16, 96, dtype=dtype)[:, :, :64], torch.empty(8, 64, dtype=BFLOAT16)
    with counting() as launches, LooseOps() as loose:
        project(x, weight)
    assert loose.names == []
    assert [launch.kernel for launch in launches] == [*before, LIBRARY]


def test_experts_leave_nothing_to_torch():
    x, ids, stack = torch.empty(64, 1, 32), torch.empty(64, 1, 2, dtype=torch.int32), torch.empty(4 * 32, 32)
    shares = torch.empty(ids.shape)
    with counting() as launches, LooseOps() as loose:
        triton_experts(
            x=x, ids=ids, shares=shares, up=plain(stack), down=plain(stack), count=4, activation="silu", gated=False
        )
    assert loose.names == []
    assert [launch.kernel for launch in launches] == ["experts_sort", "matmul_tiles", "matmul_tiles", "experts_sum"]
