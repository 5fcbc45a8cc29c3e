"""The Mamba2 mixer: four launches. The gate is folded into the recurrence, and its norm into the last projection."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fastdecode.blocks.base import Mixer, Pass, State
from fastdecode.blocks.conv import Conv
from fastdecode.blocks.projection import Norm, Projection, project
from fastdecode.cache.layout import Recurrent, Spec
from fastdecode.ops.ssm import ssm


@dataclass(frozen=True)
class Mamba2(Mixer):
    norm: Norm
    into: Projection
    conv: Conv
    A_log: Tensor  # (heads, 1, 1)
    D: Tensor  # (heads, 1)
    dt_bias: Tensor  # (heads, 1)
    dt_limit: tuple[float, float]
    gated_norm: Norm | None
    out: Projection
    heads: int
    head_dim: int
    groups: int
    state_size: int
    gains: Tensor | None = None  # one for each result of `into`
    gate_last: bool = False  # the gate comes after the norm, which then takes a launch of its own

    def states(self) -> dict[str, Spec]:
        return {"conv": self.conv.spec(), "ssm": Recurrent((self.heads, self.head_dim, self.state_size))}

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        projected = project(x, [self.into], context, norm=self.norm, gains=self.gains)
        y, norm = self.mix_and_keep_inputs(projected, state, context), self.gated_norm
        if self.gate_last and norm is not None:
            y, norm = norm(y, context, gate=projected[:, :, : y.shape[2]]), None
        return project(y, [self.out], context, norm=norm, residual=residual)

    def step_sizes(self, dt: Tensor) -> Tensor:
        return F.softplus(dt.float() + self.dt_bias[:, 0]).clamp(*self.dt_limit)

    def mix(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        inner, shared = self.heads * self.head_dim, self.groups * self.state_size
        by_head, by_group = (*projected.shape[:2], self.heads, -1), (*projected.shape[:2], self.groups, -1)
        z, xBC, dt = projected.split([inner, inner + 2 * shared, self.heads], 2)
        x, B, C = self.conv(xBC, state, context).split([inner, shared, shared], 2)
        context.note_dt(dt)
        y = ssm(
            x=x.view(by_head),
            state=state["ssm"],
            dt=dt.view(by_head),
            A=self.A_log,
            B=B.view(by_group),
            C=C.view(by_group),
            D=self.D,
            z=None if self.gate_last else z.view(by_head),
            dt_bias=self.dt_bias,
            counts=context.counts,
            slots=context.slots,
            a_is_log=True,
            softplus=True,
            dt_min=self.dt_limit[0],
            dt_max=self.dt_limit[1],
            backend=context.backend,
            commit=context.commits,
        )
        return y.view(x.shape)
