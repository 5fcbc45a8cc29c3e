"""Projections: the fused kernel up to 16 rows, and a matrix product between two small kernels above that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastdecode.kernels import addresses, common, tuning
from fastdecode.kernels.common import DTYPES, blocks, padded, register_budget, row_stride
from fastdecode.kernels.launch import launch, weights_are_constant
from fastdecode.kernels.linear_epilogue import linear_epilogue, output_sizes
from fastdecode.kernels.linear_fused import linear_fused
from fastdecode.kernels.linear_narrow import MOST_OUTPUTS, project_narrow
from fastdecode.kernels.linear_tiles import Tiles, project_tiles, tiles_for
from fastdecode.kernels.linear_tilings import (
    Tiling,
    hopper_matrix_tilings,
    hopper_vector_tiling,
    matrix_tilings,
    packed_tilings,
    vector_tilings,
    word_tilings,
)
from fastdecode.kernels.linear_window import Window, window_arguments
from fastdecode.kernels.norm import norm
from fastdecode.kernels.packed_row import largest_code
from fastdecode.kernels.packing import SMALLEST_TILE, packing_of, tables_of
from fastdecode.kernels.pointwise import join_into
from fastdecode.kernels.reorder import reorder
from fastdecode.kernels.unpack import unpack
from fastdecode.ops.checks import empty_rows
from fastdecode.ops.linear import LinearCall
from fastdecode.quantization.stacks import holder
from fastdecode.quantization.weight import Weight

FUSED_ROWS = 16
_EPILOGUE_BLOCK = 1024
_JOINED_ROWS = 64  # up to here, one launch reads several plain weights
_PACKED_ROWS = 256  # above this, a packed weight is unpacked once for cuBLAS
_MOST_UNPACKED_BYTES = 256 << 20
_NO_TABLE = addresses.Table()
_NO_NORM: dict[str, Any] = dict(
    norm_weight=None, norm_bias=None, eps=0.0, groups=1, center=False, factor=1.0, offset=0.0
)


@dataclass(kw_only=True)
class _Layer(LinearCall):
    """A call, with what its launches need. Functions take x separately, since it is normalised and reshaped."""

    operand: torch.dtype  # what both factors are rounded to for the tensor cores
    backend: str = "triton"
    window: Window | None = None
    table: addresses.Table = _NO_TABLE  # for separate experts. `weights` then holds only the first

    def new_result(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], sum(output_sizes(self.weights, self.gated)))
        return empty_rows(x, shape, self.dtype, self.aligned)

    @property
    def packed(self) -> bool:
        return self.weights[0].packed

    @property
    def packing(self) -> str:
        return packing_of(self.weights[0].format)

    @property
    def in_words(self) -> bool:
        """Whether the codes and the scales lie where they can be read as 32-bit words."""
        tensors = (tensor for weight in self.weights for tensor in (weight.matrix, weight.tables[0]))
        return self.table.alignment >= 4 and all(tensor.data_ptr() % 4 == 0 for tensor in tensors)

    @property
    def bare(self) -> bool:
        """Whether the matrix products are the result, with no epilogue."""
        extras = self.gated or self.biases or self.scales or self.gains is not None or self.residual is not None
        return self.activation == "none" and not extras

    def epilogue(self) -> dict[str, object]:
        """The arguments that both kernels hand on to `linear_epilogue.finish`."""
        present = {part: bias for part, bias in enumerate(self.biases) if bias is not None}
        if self.halves and present:
            present = dict(enumerate(present[0].chunk(2, dim=-1)))
        return {
            "biases": tuple(present.values()) or None,
            "bias_strides": tuple(0 if bias.dim() == 1 else row_stride(bias) for bias in present.values()) or None,
            "scales": tuple(map(float, self.scales or ())) * (1 + self.halves) or None,
            "gains": self.gains,
            "residual": self.residual,
            "BIAS_PARTS": sum(part << 2 * index for index, part in enumerate(present)),
            "ACTIVATION": self.activation,
            "GATED": self.gated,
        }

    def without_norm(self) -> "_Layer":
        return replace(self, norm_weight=None, norm_bias=None, groups=1, center=False)

    def normalise(self, x: Tensor) -> Tensor:
        """Run the norm as a launch of its own, and round its result to the operands' dtype."""
        return norm(self.norm_of(x), self.operand)


def _reordered(x: Tensor, layer: _Layer, order: Tensor) -> Tensor:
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
    *, out: Tensor, x: Tensor, layer: _Layer, tiling: Tiling, ids: Tensor | None = None, experts: int = 1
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


def multiply(x: Tensor, weight: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """x @ weight.T in `dtype`, which is the operands' own (and then `out` may be given) or fp32."""
    if dtype == weight.dtype:
        return torch.mm(x, weight.T, out=out)
    if x.is_cuda:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return torch.mm(x.float(), weight.float().T)  # torch has no `out_dtype` on a CPU


def _product(x: Tensor, *, weight: Weight, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    return multiply(x, weight=unpack(weight, x.dtype) if weight.packed else weight.matrix, dtype=dtype, out=out)


def _finished(products: Sequence[Tensor], layer: _Layer, splits: int = 1) -> Tensor:
    """Launch the epilogue on one (splits·rows, outputs) product for each weight."""
    sizes, rows = output_sizes(layer.weights, layer.gated), len(products[0]) // splits
    parts = products[0].chunk(2, dim=1) if layer.halves else tuple(products)
    out = layer.new_result(parts[0][:rows])
    launch(linear_epilogue, (rows * sum(blocks(size, _EPILOGUE_BLOCK) for size in sizes),))(
        out=out,
        products=parts,
        product_strides=tuple(part.stride(0) for part in parts),
        sizes=sizes,
        width=out.stride(0),
        rows=rows,
        SPLITS=splits,
        BLOCK=_EPILOGUE_BLOCK,
        **layer.epilogue(),
    )
    return out


def _by_cublas(x: Tensor, layer: _Layer) -> Tensor:
    sizes = list(output_sizes(layer.weights, layer.gated))
    product = layer.operand if layer.dtype == layer.operand else torch.float32
    if layer.bare and layer.dtype == layer.operand:
        out = layer.new_result(x)
        for weight, columns in zip(layer.weights, out.split(sizes, dim=1), strict=True):
            _product(x, weight=weight, dtype=layer.operand, out=columns)
        return out
    if layer.bare and layer.dtype == product and len(sizes) == 1 and not layer.aligned:
        return _product(x, weight=layer.weights[0], dtype=product)
    return _finished([_product(x, weight=weight, dtype=product) for weight in layer.weights], layer)


def _by_tiles(x: Tensor, layer: _Layer, tiles: Tiles) -> Tensor:
    if tiles.splits == 1:
        return project_tiles(
            out=layer.new_result(x), x=x, weights=layer.weights, tiles=tiles, epilogue=layer.epilogue()
        )
    sizes = [weight.outputs for weight in layer.weights]
    sums = x.new_empty((tiles.splits * len(x), sum(sizes)), dtype=torch.float32)
    bare = _Layer(x=x, weights=layer.weights, dtype=sums.dtype, operand=layer.operand)
    project_tiles(out=sums, x=x, weights=layer.weights, tiles=tiles, epilogue=bare.epilogue())
    return _finished(sums.split(sizes, dim=1), layer, tiles.splits)


def _multiplied(x: Tensor, layer: _Layer, tiles: Tiles | None) -> Tensor:
    """Project a normalised 2-D x of the operands' dtype: with `linear_tiles`, or with cuBLAS if `tiles` is None."""
    return _by_cublas(x, layer) if tiles is None else _by_tiles(x, layer, tiles)


def _choose_tiles(x: Tensor, layer: _Layer) -> Tiles | None:
    rows, width = x.shape
    sizes = tuple(weight.outputs for weight in layer.weights)
    if layer.packed:
        unpacks = rows > _PACKED_ROWS and max(sizes) * width * x.element_size() <= _MOST_UNPACKED_BYTES
        return None if unpacks else tiles_for(x, layer.weights, layer.gated)
    joins = len(sizes) > 1 or layer.gated or (layer.residual is not None and common.is_hopper(x.device))
    if not joins or not FUSED_ROWS < rows <= _JOINED_ROWS or x.dtype == torch.float32:
        return None

    def trial() -> tuning.Trial[Tiles | None]:
        inputs = tuning.noise(x.shape, x.dtype, x.device)
        return tuning.Trial(lambda tiles: _multiplied(inputs, layer, tiles), (layer.operand, layer.dtype))

    key = ("joined linear", padded(rows), width, sizes, layer.operand, layer.dtype, layer.gated, layer.bare)
    return tuning.choose(key, (tiles_for(x, layer.weights, layer.gated), None), x.device, trial)


def _unfused(x: Tensor, layer: _Layer) -> Tensor:
    if layer.norm_weight is not None:
        x = layer.normalise(x)
    elif x.dtype != layer.operand:
        x = join_into(out=x.new_empty(x.shape, dtype=layer.operand), pieces=[x[:, :, None]])  # takes any strides
    flat = x.view(-1, x.shape[2])
    return _multiplied(flat, layer, _choose_tiles(flat, layer)).view(*x.shape[:2], -1)


def _is_narrow(x: Tensor, layer: _Layer) -> bool:
    """Whether the call suits `linear_narrow`: a few rows, and too few outputs to fill the GPU, as in a router."""
    alone = len(layer.weights) == 1 and layer.bare and layer.norm_weight is None and not layer.packed
    few = 1 < x.shape[0] * x.shape[1] <= FUSED_ROWS and layer.weights[0].outputs <= MOST_OUTPUTS
    return alone and few and layer.dtype == torch.float32 and not layer.aligned


def _run(x: Tensor, layer: _Layer, tiling: Tiling | None) -> Tensor:
    if tiling is None:
        return _unfused(x, layer)
    if tiling.norm_first:
        x, layer = layer.normalise(x), layer.without_norm()
    return _fused(out=layer.new_result(x), x=x, layer=layer, tiling=tiling)


def _tilings(layer: _Layer, *, outputs: int, x: Tensor, rows: int) -> tuple[Tiling, ...]:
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


def _candidates(layer: _Layer, *, outputs: int, x: Tensor, rows: int) -> tuple[Tiling | None, ...]:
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


def _choose(x: Tensor, layer: _Layer) -> Tiling | None:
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
    layer = _Layer(x=x, weights=[holder(stack)], activation=activation, gated=gated, dtype=out.dtype, operand=operand)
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
    layer = _Layer(**fields, operand=operand, window=window)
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
