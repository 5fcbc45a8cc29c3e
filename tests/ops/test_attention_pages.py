"""Attention through a page table, against float64 attention on rows whose keys lie in one piece."""

import pytest
import torch

from fastdecode.ops.attention import attention
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near
from tests.ops.references import reference_attention
from tests.ops.test_attention import (
    CACHES,
    assert_same,
    in_float64,
    make,
    verify_then_append,
    with_norms_and_a_cap,
)

SPARE_PAGES = 3
CASES = {
    "one-page-a-row": dict(page_size=75, tokens=1, lengths=[70, 200, 0], capacity=75, kv_heads=2, half=12),
    "one-page-a-row-chunk": dict(page_size=13, tokens=20, lengths=[33, 2], counts=[20, 7], capacity=13, kv_heads=2),
    "edges-of-pages": dict(page_size=16, tokens=1, lengths=[0, 16, 79, 129], capacity=160, kv_heads=2, half=12),
    "large-pages": dict(page_size=128, tokens=1, lengths=[300], capacity=512, positions=290),
    "long-row": dict(page_size=16, tokens=1, lengths=[1100], capacity=1120, window=1093),
    "past-the-table": dict(page_size=16, tokens=1, lengths=[2**31 - 1, 107], capacity=48),
    "past-the-window": dict(page_size=32, tokens=1, lengths=[171, 20], counts=[1, 0], capacity=192, window=67),
    "draft": dict(page_size=16, tokens=4, lengths=[30, 64], counts=[4, 2], capacity=96, kv_heads=2, half=5),
    "prompt": dict(page_size=16, tokens=70, lengths=[0, 101], counts=[70, 9], capacity=128, half=12),
    "chunk-in-large-pages": dict(page_size=128, tokens=20, lengths=[245], capacity=384, window=150, positions=260),
    "whole-tiles-past-the-table": dict(page_size=16, tokens=5, lengths=[395], capacity=208, kv_heads=2),
    "chunk-past-the-table": dict(page_size=16, tokens=55, lengths=[107], capacity=48),
}


def scatter(cache, table, page_size):
    """A pool in which page table[row, column] holds that part of the row's cache, and every other page holds NaN."""
    pool = cache.new_full((table.numel() + SPARE_PAGES, cache.shape[1], page_size, cache.shape[3]), torch.nan)
    pool[table.long()] = cache.unflatten(2, (-1, page_size)).transpose(1, 2)
    return pool


def shuffled_table(arguments, page_size):
    batch, _, capacity, _ = arguments["keys"].shape
    used = batch * capacity // page_size
    return torch.randperm(used + SPARE_PAGES)[:used].view(batch, -1).to(arguments["lengths"])


def in_pages(arguments, table, page_size):
    """The same call on a pool. Its table is a slice of a wider one, and the entries that it doesn't need hold junk."""
    ends = arguments["lengths"].long().clamp(min=0) + arguments["q"].shape[1]
    needed = torch.arange(table.shape[1], device=table.device) * page_size < ends[:, None]
    junk = table.new_tensor([-1, 2**31 - 1, -(2**31), 0, 1])[torch.randint(5, table.shape)]
    pages = table.where(needed, junk).repeat(1, 2)[:, : table.shape[1]]
    return arguments | {name: scatter(arguments[name], table, page_size) for name in CACHES} | {"pages": pages}


def assert_pools_hold(paged, wanted, table):
    keys, values = (scatter(wanted[name], table.cpu(), paged[name].shape[2]) for name in CACHES)
    assert_near(paged["keys"], keys, keys.dtype)
    assert_same(paged["values"], values)


def make_case(backend, dtype, page_size, **case):
    """A call without pages, and a table to lay its caches out by."""
    arguments = make(backend, dtype, **case)
    return arguments, shuffled_table(arguments, page_size), page_size


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_shuffled_pages(backend, case, dtype):
    arguments, table, page_size = make_case(backend, dtype, **CASES[case])
    paged, wanted = in_pages(arguments, table, page_size), in_float64(arguments)
    assert_near(attention(**paged, backend=backend.name), reference_attention(**wanted), dtype)
    assert_pools_hold(paged, wanted, table)


@pytest.mark.parametrize("case", ["one-page-a-row", "past-the-table", "draft"])
def test_verify_then_append(backend, case):
    arguments, table, page_size = make_case(backend, FLOAT32, **CASES[case])
    arguments = with_norms_and_a_cap(backend, arguments)
    paged, wanted = in_pages(arguments, table, page_size), in_float64(arguments)
    assert_near(verify_then_append(backend, paged), reference_attention(**wanted), FLOAT32)
    assert_pools_hold(paged, wanted, table)


@pytest.mark.parametrize("tokens", [1, 12])
def test_rows_share_the_pages_of_a_prefix(backend, tokens):
    arguments, table, page_size = make_case(backend, FLOAT32, 16, tokens=tokens, lengths=[32, 45, 60], capacity=80)
    table[1:, :2] = table[0, :2]
    for name in CACHES:
        arguments[name][1:, :, :32] = arguments[name][0, :, :32]
    paged, wanted = in_pages(arguments, table, page_size), in_float64(arguments)
    assert_near(attention(**paged, backend=backend.name), reference_attention(**wanted), FLOAT32)
    assert_pools_hold(paged, wanted, table)


@pytest.mark.parametrize("skipped", [[0, 2], [0, 1, 2]], ids=["some", "all"])
@pytest.mark.parametrize("page_size", [16, 48])
@pytest.mark.parametrize("tokens", [1, 12])
def test_a_row_whose_first_entry_is_out_of_range_is_skipped(backend, tokens, page_size, skipped):
    arguments, table, _ = make_case(backend, FLOAT32, page_size, tokens=tokens, lengths=[20, 30, 5], capacity=48)
    paged, wanted = in_pages(arguments, table, page_size), in_float64(arguments)
    paged["pages"][skipped, 0] = table.new_tensor([-1, len(paged["keys"]), 2**31 - 1])[: len(skipped)]
    for name in ("q", "k", "v"):
        paged[name][skipped] = torch.nan
    wanted["counts"] = torch.tensor([0 if row in skipped else tokens for row in range(3)])
    result = attention(**paged, backend=backend.name)
    assert not result[skipped].any()
    assert_near(result, reference_attention(**wanted), FLOAT32)
    assert_pools_hold(paged, wanted, table)


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_later_entry_that_is_out_of_range_reads_the_nearest_page_and_writes_nothing(backend, tokens):
    arguments = make(backend, FLOAT32, tokens=tokens, lengths=[50], capacity=64)
    table = backend.integers([[3, 0, 4 + SPARE_PAGES - 1, 2]])
    paged, wanted = in_pages(arguments, table, 16), in_float64(arguments)
    paged["pages"] = backend.integers([[3, -5, 2**31 - 1, 2]])
    expected = reference_attention(**wanted, commit=False)
    assert_near(attention(**paged, commit=False, backend=backend.name), expected, FLOAT32)
    for entry in (-1, len(paged["keys"])):
        paged["pages"][0, 3] = entry
        attention(**paged, backend=backend.name)
        assert_pools_hold(paged, wanted, table)


@pytest.mark.parametrize("tokens", [1, 3])
def test_the_reference_reads_no_value_on_the_host_off_the_cpu(tokens):
    """Reading a value of a meta tensor raises, and so does an op whose result's shape depends on values."""
    with torch.device("meta"):
        new = {name: torch.empty(2, tokens, 1, 8) for name in ("k", "v")}
        caches = {name: torch.empty(9, 1, 16, 8) for name in CACHES}
        rows = {name: torch.empty(2, dtype=torch.int32) for name in ("lengths", "counts")}
        q, pages = torch.empty(2, tokens, 1, 2, 8), torch.empty(2, 4, dtype=torch.int32)
    assert reference_attention(q=q, **new, **caches, **rows, pages=pages, scale=1.0).shape == q.shape


@pytest.mark.parametrize(
    ("pages", "page_size", "error", "message"),
    [
        (torch.zeros(1, 2, dtype=torch.int32), 24, ValueError, "a power of two from 16 up, got 24"),
        (torch.zeros(1, 2, dtype=torch.int32), 8, ValueError, "a power of two from 16 up, got 8"),
        (torch.zeros(1, 2, dtype=torch.int64), 16, TypeError, "pages must be torch.int32, got torch.int64"),
        (torch.zeros(2, 2, dtype=torch.int32), 16, ValueError, r"pages must have shape \(1, n\), got \(2, 2\)"),
        (None, 16, ValueError, r"key_cache must have shape \(1, 1, capacity, 8\), got \(3, 1, 16, 8\)"),
    ],
)
def test_bad_tables(pages, page_size, error, message):
    new = dict(q=torch.ones(1, 1, 1, 2, 8), k=torch.ones(1, 1, 1, 8), v=torch.ones(1, 1, 1, 8))
    caches = {name: torch.ones(3, 1, page_size, 8) for name in CACHES}
    with pytest.raises(error, match=message):
        attention(**new, **caches, lengths=torch.zeros(1).int(), pages=pages, scale=1.0, backend="reference")
