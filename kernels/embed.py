"""The embedding lookup, in any packing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, load_wide, padded, wait_for_inputs
from fastdecode.kernels.launch import launch
from fastdecode.kernels.packing import SMALLEST_TILE, load_tile, packing_of, tables_of
from fastdecode.ops.embed import EmbedCall


@triton.jit(
    do_not_specialize=["row_stride", "token_stride", "tokens", "vocabulary", "first"],
    do_not_specialize_on_alignment=["ids"],
)
def embed_rows(
    out: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    tables: tl.tuple,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    first: tl.tensor,
    aliases: tl.tuple,
    WIDTH: tl.constexpr,
    PACKING: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Look up rows of a weight, and unpack them.

    ids: (batch, tokens). Writes `out` (batch, tokens, WIDTH). A program takes COLUMNS of one token.
    """
    wait_for_inputs(DEPENDENT)
    place = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * COLUMNS
    token = tl.load(ids + place // tokens * row_stride + place % tokens * token_stride)
    if aliases is not None:
        for index in tl.static_range(1, len(aliases)):
            token = tl.where(token == aliases[index], aliases[0], token)
    token -= tl.maximum(first, 0)
    held = (first < 0) | ((token >= 0) & (token < vocabulary))
    rows = tl.zeros((1, 1), tl.int64) + tl.minimum(tl.maximum(token, 0), vocabulary - 1)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    if PACKING == "plain":
        values = load_wide(weight + rows * WIDTH + columns, columns < WIDTH)
    else:
        values = load_tile(
            weight,
            tables,
            part=0,
            rows=rows,
            owned=rows >= 0,
            start=start,
            WIDTH=WIDTH,
            PACKING=PACKING,
            COLUMNS=COLUMNS,
        )
    tl.store(out + place * WIDTH + columns, tl.where(held, values, 0.0), columns < WIDTH)


def embed(call: EmbedCall) -> Tensor:
    """Launch the lookup, as one kernel."""
    ids = call.ids
    weight = call.weight
    out = ids.new_empty((*ids.shape, weight.inputs), dtype=torch.float32)
    columns = padded(weight.inputs, least=SMALLEST_TILE, most=1024)
    launch(embed_rows, (ids.numel(), blocks(weight.inputs, columns)))(
        out=out,
        ids=ids,
        weight=weight.matrix,
        tables=tables_of([weight]),
        row_stride=ids.stride(0),
        token_stride=ids.stride(1),
        tokens=ids.shape[1],
        vocabulary=weight.outputs,
        first=call.first,
        aliases=tuple(call.aliases) or None,
        WIDTH=weight.inputs,
        PACKING=packing_of(weight.format),
        COLUMNS=columns,
        num_warps=2 if weight.packed else 4,
    )
    return out
