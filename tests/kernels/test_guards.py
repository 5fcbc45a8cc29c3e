"""Planted faults, which the guards that tests/conftest.py puts around every interpreted launch must catch."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from fastdecode.kernels import addresses
from fastdecode.quantization.plain import plain
from fastdecode.quantization.stacks import separate
from tests.ops.backends import INTERPRETED
from tests.rehearsal import guards

pytestmark = INTERPRETED


@triton.jit
def copy(out, sources, read_from, write_from, count):
    """Reads eight values, and keeps `count` of them."""
    lanes = tl.arange(0, 8)
    tl.store(out + write_from + lanes, tl.load(sources[0] + read_from + lanes), lanes < count)


@triton.jit
def copy_through(out, table, read_from):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.load(addresses.pointer_at(table + 1, out, 4) + read_from + lanes))


@triton.jit
def count_up(totals):
    tl.atomic_add(totals + tl.arange(0, 8), 1)


@triton.jit
def store_then_load(out, written, read):
    tl.store(written, 7.0)
    tl.store(out, tl.load(read + 1))


@triton.jit
def bare_condition(out, count):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, 1.0, (lanes < 8) & (count > 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize(("read_from", "element"), [(1, 8), (-1, -1)])
def test_a_stray_load_fails_though_its_value_is_discarded(dtype, read_from, element):
    out, source = torch.zeros(2, 8, dtype=dtype)  # neighbours, so the stray address is that of an argument
    message = f"copy loads at byte {element * dtype.itemsize} of sources, which has {8 * dtype.itemsize} bytes"
    with pytest.raises(InterpreterError, match=message):
        copy[(1,)](out, (source,), read_from, 0, 0)


def test_loads_through_a_table_of_pointers_are_checked():
    out, stack = torch.zeros(8), separate([plain(each) for each in torch.ones(2, 2, 8)[:, :1]])
    table = addresses.table_of(stack).addresses
    copy_through[(1,)](out, table, 0)
    assert out.tolist() == [1] * 8
    with pytest.raises(InterpreterError, match="copy_through loads at byte 32 of a tensor in a table"):
        copy_through[(1,)](out, table, 1)


def test_a_stray_store_fails_unless_it_is_masked():
    out, source = torch.zeros(8), torch.arange(1.0, 9.0)
    copy[(1,)](out, (source,), 0, 1, 7)
    assert out.tolist() == list(range(8))
    with pytest.raises(InterpreterError, match="copy stores at byte 32 of out"):
        copy[(1,)](out=out, sources=(source,), read_from=0, write_from=1, count=8)
    with pytest.raises(InterpreterError, match="count_up updates at byte 28 of totals"):
        count_up[(1,)](torch.zeros(7, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_nan_lies_on_either_side_of_an_input(monkeypatch, dtype):
    monkeypatch.setattr(guards._Bounds, "check", lambda *_: None)
    out = torch.zeros(8, dtype=dtype)
    copy[(1,)](out, (torch.ones(20, dtype=dtype)[5:10],), -1, 0, 8)
    assert out.isnan().tolist() == [True] + [False] * 5 + [True] * 2


def test_the_gaps_of_a_slice_read_as_nan_and_refuse_stores():
    out, gapped = torch.zeros(8), torch.ones(2, 5)[:, :3]
    copy[(1,)](out, (gapped,), 0, 0, 8)
    assert out.isnan().tolist() == [False] * 3 + [True] * 2 + [False] * 3
    with pytest.raises(guards.StrayAccess, match="copy stores between the elements of out"):
        copy[(1,)](gapped, (torch.zeros(8),), 0, 0, 8)


def test_arguments_that_overlap_still_share_their_memory():
    out, shared = torch.zeros(1), torch.zeros(3)
    store_then_load[(1,)](out, shared[1:], shared)
    assert out.item() == 7 and shared.tolist() == [0, 7, 0]


def test_a_tensor_too_large_to_copy_is_still_checked():
    source = torch.empty(guards.LARGEST_COPY + 1, dtype=torch.uint8)
    with pytest.raises(InterpreterError, match=f"loads at byte {len(source)} of sources"):
        copy[(1,)](torch.zeros(8), (source,), len(source) - 7, 0, 0)


def test_a_mask_that_only_some_versions_take_fails_on_all():
    with pytest.raises(InterpreterError, match="as_mask"):
        bare_condition[(1,)](torch.zeros(8), 1)
