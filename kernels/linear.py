"""Projections: the fused kernel up to 16 rows, and cuBLAS between two small kernels above that."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.kernels import common, tuning
from fastdecode.kernels.common import SMALLEST_DOT, blocks, padded, register_budget
from fastdecode.kernels.linear_epilogue import linear_epilogue, output_sizes
from fastdecode.kernels.linear_fused import linear_fused
from fastdecode.kernels.norm import norm_as

FUSED_ROWS = 16
_EPILOGUE_BLOCK = 1024


class Tiling(NamedTuple):
    """How `linear_fused` is launched. As a choice, None stands for cuBLAS."""

    outputs: int
    inputs: int
    warps: int
    stages: int


class _Layer(NamedTuple):
    """Everything about a call but x."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    groups: int
    center: bool
    activation: str
    gated: bool
    residual: Tensor | None
    dtype: torch.dtype


@functools.cache
def _vector_tilings(outputs: int, group_width: int, streams: int, item: int, processors: int) -> tuple[Tiling, ...]:
    """For one row. A program has 16 KB of weights in flight, which is eight 16-byte loads in each of 128 threads."""
    lanes = 32 * 16 // item  # the columns that one warp loads at once
    widest = padded(group_width, least=lanes)
    rows, columns = 8 // streams, min(4 * lanes, widest)
    while rows > 1 and outputs < 3 * processors * rows:
        rows, columns = rows // 2, min(2 * columns, widest, 16 * lanes)
    warps = min(4, columns // lanes)
    wider = min(2 * columns, widest)
    return (
        Tiling(rows, columns, warps, 1),
        Tiling(max(1, rows // 2), wider, min(8, wider // lanes), 1),
        Tiling(rows, min(columns, 2 * lanes), min(warps, 2), 4),
    )


@functools.cache
def _matrix_tilings(outputs: int, group_width: int, streams: int, item: int, processors: int) -> tuple[Tiling, ...]:
    """For 2 to 16 rows. Up to 16 KB of weights a stage keeps three stages within any card's shared memory."""

    def tiling(rows: int) -> Tiling:
        most = min(256, 8192 // (rows * streams)) if item == 2 else 32  # fp32 products are held in registers
        return Tiling(rows, padded(group_width, least=2 * SMALLEST_DOT, most=most), 4, 4)

    # Taller tiles read x less often, but there must be about one for every multiprocessor.
    if outputs * streams >= 128 * processors:
        heights = (64 // streams, 32 // streams)
    else:
        heights = (32, 16) if outputs >= 28 * processors else (16, 32)
    return tuple(map(tiling, heights))


def _fused(x: Tensor, layer: _Layer, tiling: Tiling) -> Tensor:
    rows = x.shape[0] * x.shape[1]
    sizes = output_sizes(layer.weights, layer.gated)
    out = x.new_empty((*x.shape[:2], sum(sizes)), dtype=layer.dtype)
    may_overflow = rows > 1 and layer.weights[0].dtype == torch.float16  # x is rounded to fp16 for the tensor cores
    before = layer.center or layer.norm_bias is not None or may_overflow
    # 80 registers let six programs share a multiprocessor. Moments, groups, masks and wider tiles need more.
    narrow = x.shape[2] % tiling.inputs == 0 and tiling.inputs * x.element_size() <= 512 * tiling.warps
    light = rows == 1 and narrow and not before and layer.groups == 1
    linear_fused[(sum(blocks(size, tiling.outputs) for size in sizes),)](
        *(out, x, layer.weights, layer.biases, layer.norm_weight, layer.norm_bias, layer.residual),
        *(sizes, sum(sizes), rows, layer.groups * blocks(x.shape[2] // layer.groups, tiling.inputs), layer.eps),
        GROUPS=layer.groups,
        GROUP_WIDTH=x.shape[2] // layer.groups,
        NORM="none" if layer.norm_weight is None else "before" if before else "after",
        CENTER=layer.center,
        ACTIVATION=layer.activation,
        GATED=layer.gated,
        WHOLE_BLOCKS=all(size % tiling.outputs == 0 for size in sizes),
        BLOCK_ROWS=1 if rows == 1 else FUSED_ROWS,
        BLOCK_OUT=tiling.outputs,
        BLOCK_IN=tiling.inputs,
        STAGES=tiling.stages if x.element_size() <= layer.weights[0].element_size() else min(tiling.stages, 3),
        num_warps=tiling.warps,
        **register_budget(80 if light else 128 if rows == 1 else 255),
    )
    return out


def multiply(x: Tensor, weight: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """x @ weight.T in `dtype`, which is the operands' own (and then `out` may be given) or fp32."""
    if dtype == weight.dtype:
        return torch.mm(x, weight.T, out=out)
    if x.is_cuda:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return torch.mm(x.float(), weight.float().T)  # torch has no `out_dtype` on a CPU


def _library(x: Tensor, layer: _Layer) -> Tensor:
    operand = layer.weights[0].dtype
    if layer.norm_weight is not None:
        x = norm_as(operand, x, None, layer.norm_weight, layer.norm_bias, layer.eps, layer.groups, layer.center)
    flat = x.to(operand).flatten(0, 1)
    rows = flat.shape[0]
    sizes = output_sizes(layer.weights, layer.gated)
    shape = (*x.shape[:2], sum(sizes))
    product = operand if layer.dtype == operand else torch.float32
    bare = layer.activation == "none" and not layer.gated and layer.biases is None and layer.residual is None
    if bare and layer.dtype == product and len(sizes) == 1:
        return multiply(flat, layer.weights[0], product).view(shape)
    out = x.new_empty(shape, dtype=layer.dtype)
    if bare and layer.dtype == operand:
        for weight, columns in zip(layer.weights, out.view(rows, -1).split(list(sizes), dim=1), strict=True):
            multiply(flat, weight, operand, columns)
        return out
    products = tuple(multiply(flat, weight, product) for weight in layer.weights)
    linear_epilogue[(rows * sum(blocks(size, _EPILOGUE_BLOCK) for size in sizes),)](
        *(out, products, layer.biases, layer.residual, sizes, sum(sizes), rows),
        *(layer.activation, layer.gated, _EPILOGUE_BLOCK),
    )
    return out


def _run(x: Tensor, layer: _Layer, tiling: Tiling | None) -> Tensor:
    return _library(x, layer) if tiling is None else _fused(x, layer, tiling)


def _choose(x: Tensor, layer: _Layer) -> Tiling | None:
    rows, width = x.shape[0] * x.shape[1], x.shape[2]
    if rows > FUSED_ROWS:
        return None
    weight = layer.weights[0]
    sizes = output_sizes(layer.weights, layer.gated)
    tilings = (_vector_tilings if rows == 1 else _matrix_tilings)(
        sum(sizes), width // layer.groups, 1 + layer.gated, weight.element_size(), common.processors(x.device)
    )

    def trial() -> tuning.Trial[Tiling | None]:
        inputs = tuning.noise(x.shape, x.dtype, x.device)
        return tuning.Trial(lambda tiling: _run(inputs, layer, tiling), precision=(x.dtype, weight.dtype, layer.dtype))

    extras = tuple(extra is not None for extra in (layer.biases, layer.norm_weight, layer.norm_bias, layer.residual))
    form = (layer.groups, layer.center, layer.activation, layer.gated, extras)
    key = ("linear", padded(rows), width, sizes, x.dtype, weight.dtype, layer.dtype, form)
    return tuning.choose(key, (*tilings, None), x.device, trial)


def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    groups: int,
    center: bool,
    activation: str,
    gated: bool,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """See `fastdecode.ops.linear.linear`. One launch up to 16 rows, unless tuning found cuBLAS faster."""
    if norm_weight is None:
        groups, center = 1, False
    norm = (norm_weight, norm_bias, eps, groups, center)
    layer = _Layer(tuple(weights), tuple(biases) or None, *norm, activation, gated, residual, dtype)
    with torch.cuda.device_of(x):
        return _run(x, layer, _choose(x, layer))
