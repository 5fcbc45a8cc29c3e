"""Projections: launches the fused kernel for up to 16 rows, and chooses between that and `linear_unfused`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastdecode.kernels import addresses, common, tuning
from fastdecode.kernels.common import DTYPES, blocks, padded, register_budget, row_stride
from fastdecode.kernels.launch import launch, weights_are_constant
from fastdecode.kernels.linear_epilogue import output_sizes
from fastdecode.kernels.linear_fused import FUSED_ROWS, linear_fused
from fastdecode.kernels.linear_layer import Layer
from fastdecode.kernels.linear_narrow import MOST_OUTPUTS, project_narrow
from fastdecode.kernels.linear_tilings import (
    Tiling,
    hopper_matrix_tilings,
    hopper_vector_tiling,
    matrix_tilings,
    packed_tilings,
    vector_tilings,
    word_tilings,
)
from fastdecode.kernels.linear_unfused import project_unfused
from fastdecode.kernels.linear_window import Window, window_arguments
from fastdecode.kernels.packed_row import largest_code
from fastdecode.kernels.packing import SMALLEST_TILE, tables_of
from fastdecode.kernels.reorder import reorder
from fastdecode.ops.linear import LinearCall
from fastdecode.quantization.stacks import holder
from fastdecode.quantization.weight import Weight

_NO_NORM: dict[str, Any] = dict(
    norm_weight=None, norm_bias=None, eps=0.0, groups=1, center=False, factor=1.0, offset=0.0
)


def _reordered(x: Tensor, layer: Layer, order: Tensor) -> Tensor:
    """x after the layer's norm, in the order of the weights' columns and in the operands' dtype."""
    if layer.norm_weight is not None and layer.groups > 1:
        x, layer = layer.normalise(x), layer.without_norm()
    return reorder(
        x=x.view(-1, x.shape[2]),
        order=order,
        dtype=layer.operand,
        norm_weight=layer.norm_weight,
        norm_bias=layer.norm_bias,
        eps=layer.eps,
        center=layer.center,
        factor=layer.factor,
        offset=layer.offset,
    ).view(x.shape)


def _fused(
    *, out: Tensor, x: Tensor, layer: Layer, tiling: Tiling, ids: Tensor | None = None, experts: int = 1
) -> Tensor:
    rows, width = x.shape[0] * x.shape[1] if ids is None else 1, x.shape[2]
    stacked = experts if layer.table.addresses is None else 1
    sizes = tuple(size // stacked for size in output_sizes(layer.weights, layer.gated))
    weights = tuple(layer.weights) * (1 + layer.halves)
    may_overflow = rows > 1 and layer.operand == torch.float16
    before = layer.center or layer.norm_bias is not None or may_overflow
    # 80 registers let six programs share a multiprocessor. Moments, groups, masks and wider tiles need more.
    narrow = width % tiling.inputs == 0 and tiling.inputs * x.element_size() <= 512 * tiling.warps
    light = narrow and not before and layer.groups == 1
    registers = 255 if rows > 1 or layer.packed else 80 if light else 128
    if tiling.words and not layer.weights[0].format.looks_up_codes:
        registers = 168  # so that three programs share a multiprocessor
    pairs = 1 if ids is None else ids.numel()
    # Only this many programs prefetch, or they would delay the previous kernel. Long rows make up for a longer delay.
    prefetching = common.processors(x.device) * (32 if width > 2 * tiling.inputs else 12) // tiling.warps
    launch(linear_fused, (sum(blocks(size, tiling.outputs) for size in sizes), pairs), early=rows == 1)(
        out=out,
        x=x,
        weights=tuple(weight.matrix for weight in weights),
        tables=tables_of(weights),
        norm_weight=layer.norm_weight,
        norm_bias=layer.norm_bias,
        ids=ids,
        x_stride=row_stride(x),
        sizes=sizes,
        width=out.stride(-2),
        rows=rows,
        steps=layer.groups * blocks(width // layer.groups, tiling.inputs),
        eps=layer.eps,
        code_mask=largest_code(layer.packing) if tiling.words else None,
        prefetching=prefetching if rows == 1 else 0,
        constant_weights=int(tiling.preloads and weights_are_constant()),
        GROUPS=layer.groups,
        GROUP_WIDTH=width // layer.groups,
        NORM="none" if layer.norm_weight is None else "before" if before else "after",
        CENTER=layer.center,
        FACTOR=layer.factor,
        OFFSET=layer.offset,
        PACKING=layer.packing,
        OPERAND=DTYPES[layer.operand],
        SECOND_ROW=sizes[0] if layer.halves else 0,
        EXPERTS=experts,
        COPIES=1 if ids is None else pairs // x.shape[1],
        WHOLE_BLOCKS=all(size % tiling.outputs == 0 for size in sizes),
        BLOCK_ROWS=1 if rows == 1 else FUSED_ROWS,
        BLOCK_OUT=tiling.outputs,
        BLOCK_IN=tiling.inputs,
        STAGES=tiling.stages,
        PRELOAD=tiling.preloads,
        num_warps=tiling.warps,
        **layer.table.arguments(),
        **window_arguments(layer.window),
        **layer.epilogue(),
        **register_budget(registers),
    )
    return out


def _is_narrow(x: Tensor, layer: Layer) -> bool:
    """Whether the call suits `linear_narrow`: a few rows, and too few outputs to fill the GPU, as in a router."""
    alone = len(layer.weights) == 1 and layer.bare and layer.norm_weight is None and not layer.packed
    few = 1 < x.shape[0] * x.shape[1] <= FUSED_ROWS and layer.weights[0].outputs <= MOST_OUTPUTS
    return alone and few and layer.dtype == torch.float32 and not layer.aligned


def _run(x: Tensor, layer: Layer, tiling: Tiling | None) -> Tensor:
    if tiling is None:
        return project_unfused(x, layer)
    if tiling.norm_first:
        x, layer = layer.normalise(x), layer.without_norm()
    return _fused(out=layer.new_result(x), x=x, layer=layer, tiling=tiling)


def _tilings(layer: Layer, *, outputs: int, x: Tensor, rows: int) -> tuple[Tiling, ...]:
    sizes = {
        "outputs": outputs,
        "group_width": x.shape[-1] // layer.groups,
        "streams": 1 + layer.gated,
        "processors": common.processors(x.device),
    }
    if layer.packed:
        by_words = word_tilings(**sizes, form=layer.weights[0].format) if rows == 1 and layer.in_words else ()
        return by_words or packed_tilings(**sizes, rows=rows)
    if rows == 1 and common.is_hopper(x.device):
        return (hopper_vector_tiling(**sizes, item=layer.operand.itemsize),)
    if rows == 1:
        return vector_tilings(**sizes, item=layer.operand.itemsize)
    if common.is_hopper(x.device) and x.element_size() == 2 == layer.operand.itemsize and layer.norm_weight is None:
        return hopper_matrix_tilings(**sizes)
    return matrix_tilings(**sizes, item=layer.operand.itemsize, x_item=x.element_size())


def _candidates(layer: Layer, *, outputs: int, x: Tensor, rows: int) -> tuple[Tiling | None, ...]:
    """The tilings for the tuner to time, with the default first. None stands for the unfused path.

    With several rows, a separate norm shortens the loop but costs a launch, so both ways are candidates.
    """
    tilings = _tilings(layer, outputs=outputs, x=x, rows=rows)
    if rows > 1 and layer.norm_weight is not None:
        like_normalised = x.new_empty((0, x.shape[-1]), dtype=layer.operand)
        apart = _tilings(layer.without_norm(), outputs=outputs, x=like_normalised, rows=rows)
        apart = tuple(tiling._replace(norm_first=True) for tiling in apart)
        tilings = apart + tilings[:1] if common.is_hopper(x.device) and not layer.packed else tilings + apart[:1]
    if len(tilings) == 1 or layer.window:
        return tilings
    return (*tilings, None)


def _choose(x: Tensor, layer: Layer) -> Tiling | None:
    rows, width = x.shape[0] * x.shape[1], x.shape[2]
    if rows > FUSED_ROWS:
        return None
    sizes = output_sizes(layer.weights, layer.gated)

    def trial() -> tuning.Trial[Tiling | None]:
        inputs = tuning.noise(x.shape, x.dtype, x.device)
        stateless = replace(layer, window=None)
        return tuning.Trial(lambda tiling: _run(inputs, stateless, tiling), (x.dtype, layer.operand, layer.dtype))

    extras = tuple(extra is not None for extra in (layer.norm_weight, layer.norm_bias, layer.residual, layer.window))
    form = (layer.packing, layer.groups, layer.center, layer.activation, layer.gated, bool(layer.biases), extras)
    key = ("linear", padded(rows), width, sizes, x.dtype, layer.operand, layer.dtype, form)
    return tuning.choose(key, _candidates(layer, outputs=sum(sizes), x=x, rows=rows), x.device, trial)


def each_by_its_expert(
    *, out: Tensor, x: Tensor, ids: Tensor, stack: Weight, experts: int, activation: str = "none", gated: bool = False
) -> None:
    """Fill row i of `out` with the ids[i]-th matrix of the stack times x[i // copies]. Both are 2-D. One launch."""
    operand = x.dtype if stack.packed else stack.matrix.dtype
    layer = Layer(x=x, weights=[holder(stack)], activation=activation, gated=gated, dtype=out.dtype, operand=operand)
    layer.table = addresses.table_of(stack)
    tiling = _tilings(layer, outputs=out.numel(), x=x, rows=1)[0]._replace(preloads=False)
    _fused(out=out, x=x[None], layer=layer, tiling=tiling, ids=ids, experts=experts)


def linear(call: LinearCall, window: Window | None = None) -> Tensor:
    """Launch a projection. `window` is the convolution of `fastdecode.ops.joined.linear_conv`.

    Up to 16 rows take one launch, unless the norm goes first, as on sm_90, or tuning found the unfused path faster.
    """
    x = call.x
    first = call.weights[0]
    operand = first.matrix.dtype
    if first.packed:  # codes don't tell the model's dtype, so it is taken to be the narrowest one in the call
        dtypes = (x.dtype, call.dtype, (x if call.norm_weight is None else call.norm_weight).dtype)
        operand = min(dtypes, key=lambda dtype: dtype.itemsize)
    fields = vars(call) | _NO_NORM if call.norm_weight is None else vars(call)
    layer = Layer(**fields, operand=operand, window=window)
    if _is_narrow(x, layer):
        out = x.new_empty((*x.shape[:2], first.outputs), dtype=call.dtype)
        return project_narrow(out=out, x=x.view(-1, x.shape[2]), weight=first.matrix)
    if (order := first.order) is not None:
        x = _reordered(x, layer, order)
        layer = replace(layer, **_NO_NORM)
    # A tile starts at each group of the norm, and must not start within a group of codes.
    if layer.packed and layer.groups > 1 and x.shape[2] // layer.groups % SMALLEST_TILE:
        x = layer.normalise(x)
        layer = replace(layer, **_NO_NORM)
    return _run(x, layer, _choose(x, layer))
