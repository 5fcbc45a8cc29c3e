"""The decay and the rate of the gated delta rule, from a layer's raw gates."""

import triton
import triton.language as tl

from fastdecode.kernels.common import load_wide, softplus


@triton.jit
def decay_parameters(
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    head: tl.tensor,
    lanes: tl.tensor,
    KEY_DIM: tl.constexpr,
) -> tl.tuple:
    """What `log_decay` takes for a head, or for these `lanes` of its keys: nothing if `a` is the logarithm already."""
    parameters: tl.tuple = ()
    if A_log is not None:
        parameters = (tl.exp(tl.load(A_log + head).to(tl.float32)),)
        if lanes is None:
            parameters += (tl.load(dt_bias + head).to(tl.float32),)
        else:
            parameters += (load_wide(dt_bias + head * KEY_DIM + lanes, lanes < KEY_DIM),)
    if lower_bound is not None:
        parameters += (lower_bound,)
    return parameters


@triton.jit
def log_decay(a: tl.tensor, parameters: tl.tuple) -> tl.tensor:
    """The decay's logarithm. There are no `decay_parameters` if `a` is that already, and three with a lower bound."""
    if len(parameters) == 2:
        a = -parameters[0] * softplus(a + parameters[1])
    if len(parameters) == 3:
        a = parameters[2] * tl.sigmoid(parameters[0] * (a + parameters[1]))
    return a


@triton.jit
def update_rate(b: tl.tensor, most_rate: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    return most_rate / (1.0 + tl.exp(-b)) if SIGMOID else most_rate * b
