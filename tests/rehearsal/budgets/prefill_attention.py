"""The loops in which prefill attention takes the tiles that need no mask: their length, products and waits."""

from collections.abc import Iterator
from unittest import mock

import torch
import triton

from fastdecode.kernels import attention, attention_prefill
from fastdecode.measure.present import Row
from tests.rehearsal.compiler import compiling, faults
from tests.rehearsal.machine_code import loops, waits_for_every_copy
from tests.rehearsal.wrappers import triton_attention

MOST_INSTRUCTIONS = 13  # for each exponential, of which a loop has one a score and one a query
_TABLES = {"one page a row": (4096, 1), "pages of 256 keys": (256, 16)}  # the size of a page, and a row's pages


def _row(table: str, head_dim: int = 128) -> Row:
    """Measure the compiled kernel for Mistral's heads in bf16, or with 256 channels for Gemma's."""
    page_size, columns = _TABLES[table]
    with torch.device("meta"):
        q = torch.empty(2, 300, 8, 4, head_dim, dtype=torch.bfloat16)
        new, cache = q.new_empty(2, 300, 8, head_dim), q.new_empty(64, 8, page_size, head_dim)
        lengths, pages = torch.empty(2, dtype=torch.int32), torch.empty(2, columns, dtype=torch.int32)
    with compiling("sm_90") as launches, mock.patch.object(attention, "_write"):
        triton_attention(q=q, k=new, v=new, keys=cache, values=cache, lengths=lengths, pages=pages, scale=0.1)
    tiles = [loop for loop in loops(launches[0]) if "MMA" in loop.text]
    costs = [loop.instructions / loop.text.count("MUFU.EX2") for loop in tiles]
    found = faults(launches)
    if any("HGMMA" not in loop.text for loop in tiles):
        found.append("a loop doesn't use sm_90's own tensor-core instruction")
    if any(waits_for_every_copy(loop, launches[0]) for loop in tiles):
        found.append("a loop waits for the loads that it has just issued")
    if head_dim == 128 and sum(cost <= MOST_INSTRUCTIONS for cost in costs) < 2:
        found.append(f"cached keys or new ones take over {MOST_INSTRUCTIONS} instructions an exponential in every loop")
    return {
        "kernel": "attention_prefill",
        "table": table,
        "head size": head_dim,
        "instructions of each loop": ", ".join(str(loop.instructions) for loop in tiles),
        "for each exponential": ", ".join(f"{cost:.1f}" for cost in costs),
        "faults": "; ".join(found),
    }


def rows() -> Iterator[Row]:
    yield from map(_row, _TABLES)
    yield _row("one page a row", head_dim=256)


def planted() -> list[str]:
    """The faults found when every tile is masked."""
    kernel = attention_prefill.attention_prefill
    spoilt = triton.jit(kernel.fn, do_not_specialize=kernel.do_not_specialize)
    spoilt._unsafe_update_src(kernel.src.replace("seen_by_all=seen_by_all", "seen_by_all=None"))
    with mock.patch.object(attention, "attention_prefill", spoilt):
        row = _row("one page a row")
    return [str(row["faults"])] if row["faults"] else []
