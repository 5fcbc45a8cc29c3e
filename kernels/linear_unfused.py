"""A projection as separate launches: the norm, the products by cuBLAS or `linear_tiles`, and the epilogue."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdecode.kernels import common, tuning
from fastdecode.kernels.common import blocks, padded
from fastdecode.kernels.launch import launch
from fastdecode.kernels.linear_epilogue import linear_epilogue, output_sizes
from fastdecode.kernels.linear_fused import FUSED_ROWS
from fastdecode.kernels.linear_layer import Layer
from fastdecode.kernels.linear_tiles import Tiles, project_tiles, tiles_for
from fastdecode.kernels.pointwise import join_into
from fastdecode.kernels.unpack import unpack
from fastdecode.quantization.weight import Weight

_EPILOGUE_BLOCK = 1024
_JOINED_ROWS = 64  # up to here, one launch reads several plain weights
_PACKED_ROWS = 256  # above this, a packed weight is unpacked once for cuBLAS
_MOST_UNPACKED_BYTES = 256 << 20


def multiply(x: Tensor, weight: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """x @ weight.T in `dtype`, which is the operands' own (and then `out` may be given) or fp32."""
    if dtype == weight.dtype:
        return torch.mm(x, weight.T, out=out)
    if x.is_cuda:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return torch.mm(x.float(), weight.float().T)  # torch has no `out_dtype` on a CPU


def _product(x: Tensor, *, weight: Weight, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    return multiply(x, weight=unpack(weight, x.dtype) if weight.packed else weight.matrix, dtype=dtype, out=out)


def _finished(products: Sequence[Tensor], layer: Layer, splits: int = 1) -> Tensor:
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


def _by_cublas(x: Tensor, layer: Layer) -> Tensor:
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


def _by_tiles(x: Tensor, layer: Layer, tiles: Tiles) -> Tensor:
    if tiles.splits == 1:
        return project_tiles(
            out=layer.new_result(x), x=x, weights=layer.weights, tiles=tiles, epilogue=layer.epilogue()
        )
    sizes = [weight.outputs for weight in layer.weights]
    sums = x.new_empty((tiles.splits * len(x), sum(sizes)), dtype=torch.float32)
    bare = Layer(x=x, weights=layer.weights, dtype=sums.dtype, operand=layer.operand)
    project_tiles(out=sums, x=x, weights=layer.weights, tiles=tiles, epilogue=bare.epilogue())
    return _finished(sums.split(sizes, dim=1), layer, tiles.splits)


def _multiplied(x: Tensor, layer: Layer, tiles: Tiles | None) -> Tensor:
    """Project a normalised 2-D x of the operands' dtype: with `linear_tiles`, or with cuBLAS if `tiles` is None."""
    return _by_cublas(x, layer) if tiles is None else _by_tiles(x, layer, tiles)


def _choose_tiles(x: Tensor, layer: Layer) -> Tiles | None:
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


def project_unfused(x: Tensor, layer: Layer) -> Tensor:
    """Project x (batch, T, inputs), with any number of rows."""
    if layer.norm_weight is not None:
        x = layer.normalise(x)
    elif x.dtype != layer.operand:
        x = join_into(out=x.new_empty(x.shape, dtype=layer.operand), pieces=[x[:, :, None]])  # takes any strides
    flat = x.view(-1, x.shape[2])
    return _multiplied(flat, layer, _choose_tiles(flat, layer)).view(*x.shape[:2], -1)
