"""How the Triton kernels share a batch's cached keys out among their programs."""

import math

import pytest
import torch

from tests.ops import test_attention, test_attention_pages
from tests.ops.backends import BFLOAT16, FLOAT32, INTERPRETED
from tests.rehearsal.wrappers import triton_attention

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from fastdecode.kernels import attention_shares, common  # noqa: E402
from fastdecode.kernels.attention_shares import find_share, keys_of_share  # noqa: E402
from tests.rehearsal.compiler import counting  # noqa: E402

each_triton = pytest.mark.parametrize(
    "backend",
    [pytest.param("triton-reversed", marks=INTERPRETED), pytest.param("triton-cuda", marks=pytest.mark.gpu)],
    indirect=True,
)


@triton.jit
def list_shares(out, lengths, batch, wanted):
    row, share, shares = find_share(tl.program_id(0), lengths, None, batch, 1 << 20, wanted, 1, 256, 64)
    if shares > 0:
        length = tl.load(lengths + row)
        begin, end = keys_of_share(share, shares, length, length, 64)
        out += 3 * tl.program_id(0)
        tl.store(out, row.to(tl.int32))
        tl.store(out + 1, length + begin)
        tl.store(out + 2, length + end)


def programs(batch, tokens, kv_heads, group, head_dim):
    """The grid of the attention kernel on an H100, for a cache of 32k keys a row."""
    with torch.device("meta"):
        q = torch.empty(batch, tokens, kv_heads, group, head_dim, dtype=BFLOAT16)
        cache, lengths = q.new_empty(batch, kv_heads, 32768, head_dim), torch.empty(batch, dtype=torch.int32)
    with counting("sm_90") as found:
        triton_attention(q=q, k=q[:, :, :, 0], v=q[:, :, :, 0], keys=cache, values=cache, lengths=lengths, scale=1)
    return next(math.prod(each.grid) for each in found if each.kernel in ("attention_decode", "attention_prefill"))


@pytest.mark.parametrize("tokens", [1, 2, 4, 16, 17, 64])
@pytest.mark.parametrize("heads", [(8, 4, 128), (2, 16, 128), (1, 4, 256)], ids=["llama", "nemotron", "gemma"])
def test_a_few_tokens_after_a_long_text_fill_the_card(heads, tokens):
    assert programs(1, tokens, *heads) >= 64


@each_triton
@pytest.mark.parametrize("lengths", [[32768] + [1024] * 63, [0, 5000, 1, 64, 65, 700] * 3], ids=["one-long", "uneven"])
def test_each_key_is_in_one_share_and_no_share_holds_up_the_rest(backend, lengths):
    entries = programs(len(lengths), 1, 8, 4, 128) // 8
    listed = torch.full((entries, 3), -1, dtype=torch.int32, device=backend.device)
    list_shares[(entries,)](listed, backend.integers(lengths), len(lengths), entries - len(lengths) + 1)
    shares = [share for share in listed.tolist() if share[0] >= 0]
    for row, length in enumerate(lengths):
        assert [key for own, begin, end in shares if own == row for key in range(begin, end)] == list(range(length))
    tiles = [max(1, math.ceil((end - begin) / 64)) for _, begin, end in shares]
    assert max(tiles) <= 2 * sum(tiles) / len(tiles)


CASES = {
    "step": dict(tokens=1, lengths=[700, 3, 0, 130], counts=[1, 1, 1, 0], capacity=768),
    "draft": dict(tokens=4, lengths=[900, 40], counts=[3, 4], capacity=1024, half=12),
    "draft-around-the-ring": dict(tokens=3, lengths=[2001], capacity=768, window=700, positions=2100),
    "turn-past-the-window": dict(tokens=40, lengths=[1000], capacity=768, window=600, group=4),
}


@each_triton
@pytest.mark.parametrize("page_size", [0, 16, 256])
@pytest.mark.parametrize("precision", [FLOAT32, BFLOAT16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_split_keys_match_float64(backend, monkeypatch, case, precision, page_size):
    monkeypatch.setattr(common, "processors", lambda device: 24)
    if page_size:
        made = test_attention_pages.make_case(backend, precision, page_size, **CASES[case])
        arguments = test_attention_pages.in_pages(*made)
    else:
        arguments = test_attention.make(backend, precision, **CASES[case])
    test_attention.check(backend, arguments | {"sinks": backend.random(arguments["q"].shape[3])}, precision)


@each_triton
@pytest.mark.parametrize("tokens", [1, 2])
def test_a_batch_of_several_lists(backend, monkeypatch, tokens):
    monkeypatch.setattr(attention_shares, "_LISTED_ROWS", 2)
    arguments = test_attention.make(backend, FLOAT32, tokens, [5, 150, 0, 9, 170], 180)
    test_attention.check(backend, arguments, FLOAT32)
