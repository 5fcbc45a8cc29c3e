"""RMSNorm and LayerNorm, optionally gated and in groups."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import Check, as_activation, packed, wide
from fastdecode.ops.registry import choose_backend, like_first, register, triton_kernels


def reference(
    x: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, groups: int, center: bool
) -> Tensor:
    y = wide(x) if gate is None else wide(x) * F.silu(wide(gate))
    y = y.unflatten(-1, (groups, -1))
    if center:
        y = y - y.mean(-1, keepdim=True)
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).flatten(-2) * weight
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


def check_norm(check: Check, width: int, weight: Tensor | None, bias: Tensor | None, groups: int) -> None:
    check.tensor("the norm's weight", weight, (width,))
    check.tensor("the norm's bias", bias, (width,))
    check.that(groups > 0 and width % groups == 0, f"the number of groups must divide the width {width}, got {groups}")


@register(fake=like_first)
def norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    groups: int,
    center: bool,
    backend: str,
) -> Tensor:
    """Normalise x·silu(gate) within each of `groups` equal slices, then scale and shift. `center` makes it LayerNorm.

    x, gate and the result: (batch, T, width). weight, bias: (width,).
    """
    check = Check("norm", x, backend)
    check.tensor("x", x, ("batch", "T", "width"), check.activations)
    check.tensor("gate", gate, x.shape, check.activations)
    check_norm(check, x.shape[2], weight, bias, groups)
    if backend == "native":
        return native.call("norm", native.empty(x.shape), [x, gate, weight, bias], [eps, groups, center])
    run = triton_kernels("norm").norm if backend == "triton" else reference
    return run(x, gate, weight, bias, eps, groups, center)


@torch.no_grad()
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
    rows = as_activation(x.reshape(1, -1, width), backend)
    gate = None if z is None else as_activation(z.reshape(1, -1, width), backend)
    return norm(rows, gate, packed(weight), None, eps, width // size, False, backend).view(x.shape).to(x.dtype)
