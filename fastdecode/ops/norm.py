"""RMSNorm and LayerNorm, optionally gated and in groups."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check, as_activation, packed, wide
from fastdecode.ops.public import public
from fastdecode.ops.registry import choose_backend, register, triton_kernels


def reference(
    *,
    x: Tensor,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    groups: int = 1,
    center: bool = False,
    factor: float = 1.0,
    offset: float = 0.0,
    gate: Tensor | None = None,
    gate_last: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    opened = 1.0 if gate is None else F.silu(wide(gate))
    y = (wide(x) if gate_last else wide(x) * opened).unflatten(-1, (groups, -1))
    if center:
        y = y - y.mean(-1, keepdim=True)
    scales = 1.0 if weight is None else wide(weight).view(-1, y.shape[-1])
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps) * (scales * factor + offset)).flatten(-2)
    if bias is not None:
        y = y + bias
    if gate_last:
        y = y * opened
    return (y.to(x.dtype) if residual is None else (y + residual).to(residual.dtype)).contiguous()


def check_norm(
    check: Check, *, width: int, weight: Tensor | None, bias: Tensor | None, groups: int, shared: bool = False
) -> None:
    check.that(groups > 0 and width % groups == 0, f"the number of groups must divide the width {width}, got {groups}")
    check.tensor("the norm's weight", weight, ((width, width // groups) if shared and groups > 1 else width,))
    check.tensor("the norm's bias", bias, (width,))


def _fake(x: Tensor, residual: Tensor | None) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if residual is None else residual.dtype)


@register(fake=_fake)
def norm(
    *,
    x: Tensor,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    groups: int = 1,
    center: bool = False,
    factor: float = 1.0,
    offset: float = 0.0,
    gate: Tensor | None = None,
    gate_last: bool = False,
    residual: Tensor | None = None,
    backend: str,
) -> Tensor:
    """Normalise x·silu(gate) within each of `groups` equal slices, then scale and shift. `center` makes it LayerNorm.

    x, gate, residual and the result: (batch, T, width). bias: (width,). weight: the same, or one group's width for
    all groups; the scale is weight·factor + offset. With `gate_last` the gate multiplies the normalised x. The
    residual is added last, and the result has its dtype.
    """
    check = Check("norm", x, backend)
    check.tensor("x", x, ("batch", "T", "width"), check.activations)
    check.tensor("gate", gate, x.shape, check.activations)
    check.tensor("residual", residual, x.shape, check.activations, "contiguous")
    check_norm(check, width=x.shape[2], weight=weight, bias=bias, groups=groups, shared=True)
    if backend == "native":
        scalars = [eps, groups, center, factor, offset, gate_last]
        return native.call("norm", native.empty(x.shape), [x, gate, weight, bias, residual], scalars=scalars)
    run = triton_kernels("norm").norm if backend == "triton" else reference
    return run(
        x=x,
        eps=eps,
        weight=weight,
        bias=bias,
        groups=groups,
        center=center,
        factor=factor,
        offset=offset,
        gate=gate,
        gate_last=gate_last,
        residual=residual,
    )


@public()
def gated_rms_norm(
    x: Tensor,
    weight: Tensor,
    z: Tensor | None = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Mamba2's norm: RMSNorm of x·silu(z) within each slice of `group_size` channels, times `weight`.

    x, z and the result: (..., width). weight: (width,).
    """
    check = Check("gated_rms_norm", x)
    backend = choose_backend(backend, x.device)
    check.tensor("x", x, ("rows",) * (x.dim() - 1) + ("width",), layout="any")
    check.tensor("z", z, x.shape, layout="any")
    width = x.shape[-1]
    size = width if group_size is None else group_size
    check.that(size > 0 and width % size == 0, f"group_size must divide the width {width}, got {size}")
    check.that(eps >= 0, f"eps must not be negative, got {eps}")
    check.tensor("weight", weight, (width,), layout="any")
    rows = as_activation(x.reshape(1, -1, width), backend)
    gate = None if z is None else as_activation(z.reshape(1, -1, width), backend)
    y = norm(x=rows, eps=eps, weight=packed(weight), groups=width // size, gate=gate, backend=backend)
    return y.view(x.shape).to(x.dtype)
