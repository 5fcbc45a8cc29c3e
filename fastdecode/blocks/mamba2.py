"""The Mamba2 mixer: four launches. The gate is folded into the recurrence, and its norm into the last projection."""

from dataclasses import dataclass

from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.projection import Norm, Projection, project
from fastdecode.cache.layout import Recurrent, Spec
from fastdecode.ops.conv import conv
from fastdecode.ops.ssm import ssm


@dataclass(frozen=True)
class Mamba2:
    norm: Norm
    into: Projection
    conv_weight: Tensor  # (channels, taps)
    conv_bias: Tensor | None
    A_log: Tensor  # (heads, 1, 1)
    D: Tensor  # (heads, 1)
    dt_bias: Tensor  # (heads, 1)
    dt_limit: tuple[float, float]
    gated_norm: Norm
    out: Projection
    heads: int
    head_dim: int
    groups: int
    state_size: int

    def states(self) -> dict[str, Spec]:
        channels, taps = self.conv_weight.shape
        return {"conv": Recurrent((taps, channels)), "ssm": Recurrent((self.heads, self.head_dim, self.state_size))}

    def __call__(self, x: Tensor, residual: Tensor, state: dict[str, Tensor], now: Pass) -> Tensor:
        inner, shared = self.heads * self.head_dim, self.groups * self.state_size
        by_head, by_group = (*x.shape[:2], self.heads, -1), (*x.shape[:2], self.groups, -1)
        z, xBC, dt = project(x, [self.into], now, norm=self.norm).split([inner, inner + 2 * shared, self.heads], 2)
        xBC = conv(xBC, state["conv"], self.conv_weight, self.conv_bias, now.counts, True, now.backend)
        x, B, C = xBC.split([inner, shared, shared], 2)
        y = ssm(
            x.view(by_head),
            state["ssm"],
            dt.view(by_head),
            self.A_log,
            B.view(by_group),
            C.view(by_group),
            self.D,
            z.view(by_head),
            self.dt_bias,
            now.counts,
            slots=None,
            a_is_log=True,
            softplus=True,
            dt_min=self.dt_limit[0],
            dt_max=self.dt_limit[1],
            backend=now.backend,
        )
        return project(y.view(x.shape), [self.out], now, norm=self.gated_norm, residual=residual)
