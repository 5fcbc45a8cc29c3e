"""A projection's call, as both the fused and the unfused path take it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastdecode.kernels import addresses
from fastdecode.kernels.common import row_stride
from fastdecode.kernels.linear_epilogue import output_sizes
from fastdecode.kernels.linear_window import Window
from fastdecode.kernels.norm import norm
from fastdecode.kernels.packing import packing_of
from fastdecode.ops.checks import empty_rows
from fastdecode.ops.linear import LinearCall

_NO_TABLE = addresses.Table()


@dataclass(kw_only=True)
class Layer(LinearCall):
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

    def without_norm(self) -> "Layer":
        return replace(self, norm_weight=None, norm_bias=None, groups=1, center=False)

    def normalise(self, x: Tensor) -> Tensor:
        """Run the norm as a launch of its own, and round its result to the operands' dtype."""
        return norm(self.norm_of(x), self.operand)
