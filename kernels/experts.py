"""The chosen experts' feed-forward layers. Which weights a program reads is decided on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdecode.kernels.common import blocks, load_wide, wait_for_inputs
from fastdecode.kernels.inputs_major import each_by_its_columns
from fastdecode.kernels.launch import launch
from fastdecode.kernels.linear import each_by_its_expert
from fastdecode.kernels.linear_fused import FUSED_ROWS
from fastdecode.kernels.matmul import matmul
from fastdecode.kernels.pointwise import clamped_swiglu_into
from fastdecode.kernels.reorder import reorder
from fastdecode.ops.experts import ExpertsCall
from fastdecode.quantization.stacks import holder, layout_of
from fastdecode.quantization.weight import Weight

_BLOCK = 512
_SORT_BLOCK = 1024


@triton.jit
def _expert_of(ids: tl.tensor, pair: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(ids + pair), 0), EXPERTS - 1).to(tl.int64)


@triton.jit
def experts_sum(
    out: tl.tensor,
    results: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    ids: tl.tensor,
    bias: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Add each token's weighted expert results to its residual.

    results: (tokens, CHOICES, WIDTH). Writes out: (tokens, WIDTH). A program takes BLOCK columns of one token.
    """
    wait_for_inputs(DEPENDENT)
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = tl.zeros((BLOCK,), tl.float32)
    if residual is not None:
        y = load_wide(residual + token * WIDTH + columns, inside)
    for choice in range(CHOICES):
        pair = token * CHOICES + choice
        result = load_wide(results + pair * WIDTH + columns, inside)
        if bias is not None:
            result += load_wide(bias + _expert_of(ids, pair, EXPERTS) * WIDTH + columns, inside)
        y += tl.load(shares + pair) * result
    tl.store(out + token * WIDTH + columns, y, inside)


@triton.jit
def experts_gate(
    out: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    bias: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Apply gpt-oss's clamped gating. A pair is a token with one of its chosen experts.

    x: (pairs, WIDTH, 2), gates and values. Writes out: (pairs, WIDTH). A program takes BLOCK columns of one pair.
    """
    wait_for_inputs(DEPENDENT)
    pair = tl.program_id(0).to(tl.int64)
    both = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    y = load_wide(x + pair * 2 * WIDTH + both, both < 2 * WIDTH)
    if bias is not None:
        y += load_wide(bias + _expert_of(ids, pair, EXPERTS) * 2 * WIDTH + both, both < 2 * WIDTH)
    gate, value = tl.split(tl.reshape(tl.where(y > limit, limit, y), (BLOCK, 2)))
    gated = gate / (1.0 + tl.exp(-alpha * gate)) * (tl.where(value < -limit, -limit, value) + 1.0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + pair * WIDTH + columns, gated, columns < WIDTH)


@triton.jit
def _chosen(ids: tl.tensor, pair: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The clamped ids, and EXPERTS past their end."""
    inside = pair < pairs
    return tl.where(inside, tl.minimum(tl.maximum(tl.load(ids + pair, inside, 0), 0), EXPERTS - 1), EXPERTS)


@triton.jit(do_not_specialize=["pairs"])
def experts_sort(
    places: tl.tensor,
    ends: tl.tensor,
    ids: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """A stable counting sort. ids: (pairs,). Writes the `places` (pairs,) and `ends` (EXPERTS,) of `matmul_tiles`.

    A program takes one expert and reads all the ids twice, so it depends on no other program. It counts the ids below
    its own, which gives the start of its segment, and then lists there the places of its own.
    """
    wait_for_inputs(DEPENDENT)
    expert = tl.program_id(0)
    below = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        below += (_chosen(ids, first + tl.arange(0, BLOCK), pairs, EXPERTS) < expert).to(tl.int32)
    end = tl.sum(below)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = _chosen(ids, pair, pairs, EXPERTS) == expert
        tl.store(places + end + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends + expert, end)


def segments_of(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sort the contiguous `ids` by expert. Returns their indices in that order, and where each expert's end."""
    places, ends = ids.new_empty(ids.numel(), dtype=torch.int64), ids.new_empty(count, dtype=torch.int32)
    launch(experts_sort, (count,))(
        places=places, ends=ends, ids=ids, pairs=ids.numel(), EXPERTS=count, BLOCK=_SORT_BLOCK
    )
    return places, ends


def experts(call: ExpertsCall) -> Tensor:
    """Launch the experts: three kernels, and more to sort a batch, to apply a limit or to reorder inputs."""
    x = call.x
    ids = call.ids
    tokens = x.shape[:2].numel()
    width = x.shape[2]
    pairs = ids.numel()
    rows = x.view(tokens, width)
    clamps = bool(call.limit or call.swiglu_limit)
    hidden = x.new_empty((pairs, call.down.inputs * (2 if clamps else 1)))
    activation = "none" if clamps else call.activation
    gated = call.gated and not clamps
    results = x.new_empty((pairs, width), dtype=torch.float32)
    out = x.new_empty(x.shape, dtype=torch.float32)

    def inputs(flat: Tensor, stack: Weight) -> Tensor:
        order = holder(stack).order
        return flat if order is None else reorder(x=flat, order=order, dtype=flat.dtype, ids=ids)

    def each_alone(out: Tensor, x: Tensor, stack: Weight, activation: str = "none", gated: bool = False) -> None:
        if layout_of(stack) == "inputs-major":
            each_by_its_columns(out=out, x=x, ids=ids, stack=stack.matrix)
        else:
            each_by_its_expert(
                out=out, x=x, ids=ids, stack=stack, experts=call.count, activation=activation, gated=gated
            )

    def activated() -> Tensor:
        if not clamps:
            return inputs(hidden, call.down)
        gates = hidden.new_empty((pairs, call.down.inputs))
        if call.swiglu_limit:
            return inputs(clamped_swiglu_into(out=gates, x=hidden, limit=call.swiglu_limit), call.down)
        launch(experts_gate, (pairs, blocks(call.down.inputs, _BLOCK)))(
            out=gates,
            x=hidden,
            ids=ids,
            bias=call.up_bias,
            limit=float(call.limit),
            alpha=float(call.alpha),
            EXPERTS=call.count,
            WIDTH=call.down.inputs,
            BLOCK=_BLOCK,
        )
        return inputs(gates, call.down)

    rows = inputs(rows, call.up)
    # fp32 has no tensor cores, so a tile that is nearly empty would cost more than reading an expert twice.
    if tokens == 1 or (x.dtype == torch.float32 and pairs <= min(4 * FUSED_ROWS, call.count)):
        each_alone(hidden, rows, call.up, activation, gated)
        each_alone(results, activated(), call.down)
    else:
        segments = segments_of(ids, call.count)
        choices = ids.shape[2]
        matmul(
            out=hidden, x=rows, stack=call.up, segments=segments, choices=choices, activation=activation, gated=gated
        )
        matmul(out=results, x=activated(), stack=call.down, segments=segments, choices=choices)
    launch(experts_sum, (tokens * blocks(width, _BLOCK),))(
        out=out,
        results=results,
        shares=call.shares,
        residual=call.residual,
        ids=ids,
        bias=call.down_bias,
        EXPERTS=call.count,
        WIDTH=width,
        CHOICES=ids.shape[2],
        BLOCK=_BLOCK,
    )
    return out
