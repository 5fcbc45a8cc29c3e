"""Projections, fused with the norm before them and the activation, gating and residual after them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass, Source
from fastdecode.blocks.split import Split, gathered, mean_square, renormalised, summed, summed_and_renormalised
from fastdecode.native.tape import in_python
from fastdecode.ops.dropout import dropout
from fastdecode.ops.linear import MAX_WEIGHTS, finish, linear
from fastdecode.ops.norm import norm as norm_op
from fastdecode.ops.pointwise import add, cast, multiply
from fastdecode.parallel.link import Group
from fastdecode.quantization.weight import Weight


@dataclass(frozen=True)
class Norm:
    weight: Tensor | None
    eps: float
    bias: Tensor | None = None
    groups: int = 1
    center: bool = False
    factor: float = 1.0  # the scale is weight·factor + offset
    offset: float = 0.0
    gate_last: bool = True  # otherwise a gate multiplies x before the norm
    sigmoid: bool = False  # the gate's activation, in the place of silu
    source: Source | None = field(default=None, compare=False)

    @property
    def rms_weight(self) -> Tensor | None:
        """Its weight, if it is an RMSNorm of the whole width with no more than an offset."""
        is_rms = type(self) is Norm and self.bias is None and self.groups == 1 and not self.center and self.factor == 1
        return self.weight if is_rms else None

    def __call__(
        self, x: Tensor, context: Pass, *, gate: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """norm(x)·silu(gate) + residual."""
        return norm_op(
            x=x,
            eps=self.eps,
            weight=self.weight,
            bias=self.bias,
            groups=self.groups,
            center=self.center,
            factor=self.factor,
            offset=self.offset,
            gate=gate,
            gate_last=self.gate_last,
            sigmoid=self.sigmoid,
            residual=residual,
            backend=context.backend,
        )


NO_NORM = Norm(None, 0.0)  # for an op that skips a norm without a weight


@dataclass(frozen=True)
class NoNorm(Norm):
    """Stands in where there is no norm, or where it has been applied already."""

    weight: Tensor | None = None
    eps: float = 0.0

    def __call__(
        self, x: Tensor, context: Pass, *, gate: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return x


@dataclass(frozen=True, kw_only=True)
class SharedNorm(Norm):
    """An RMSNorm whose channels are split among ranks."""

    group: Group

    @property
    def local(self) -> Norm:
        return Norm(
            self.weight,
            self.eps,
            factor=self.factor,
            offset=self.offset,
            gate_last=self.gate_last,
            sigmoid=self.sigmoid,
        )

    def __call__(
        self, x: Tensor, context: Pass, *, gate: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        assert residual is None, "it lies inside a mixer"

        def correct(y: Tensor) -> Tensor:
            return renormalised(y, mean_square(x, None if self.gate_last else gate, self.eps), self.group)

        return in_python(correct, [self.local(x, context, gate=gate)], x.shape)


@dataclass(frozen=True)
class Dropout:
    rate: float
    site: int  # its number within the model, so that no two have the same masks

    def __call__(self, x: Tensor, context: Pass) -> Tensor:
        assert context.dropout_seeds is not None and context.lengths is not None
        rows, firsts = (x, context.lengths) if context.positions is None else (x[0, :, None], context.positions)
        dropped = dropout(rows, context.dropout_seeds, firsts, self.site, self.rate, context.backend)
        return dropped.view(x.shape)


@dataclass(frozen=True)
class Adapter:
    """Adds scale·up @ down @ dropout(x) to a projection.

    If it is `stacked`, it holds several adapters side by side, and `Pass.adapter_masks` leaves each row its own.
    """

    down: Weight
    up: Weight
    scale: float = 1.0
    dropout: Dropout | None = None  # only while it is active
    before: torch.nn.Dropout | None = field(default=None, compare=False)  # the module that `dropout` is read from
    stacked: bool = False


@dataclass(frozen=True)
class Plain:
    """A linear layer whose weight, in any format, our kernels read in place."""

    weight: Weight
    bias: Tensor | None = None
    adapters: tuple[Adapter, ...] = ()
    scale: float = 1.0  # of the result
    order: int = 0  # equal for weights whose columns are in the same `Weight.order`, as those of one launch must be
    split: Split | None = None
    lora: torch.nn.Module | None = field(default=None, compare=False)  # the PEFT layer that it was read from

    @property
    def outputs(self) -> int:
        return self.weight.outputs * (self.split.group.size if self.split and not self.split.sums else 1)

    def share_of_sum(self, group: Group) -> "Plain":
        """What this rank contributes to a sum over the ranks, which must count the bias once."""
        return replace(self, split=None, bias=None if group.rank else self.bias)


@dataclass(frozen=True)
class Foreign:
    """A module that has to be called, such as a hooked layer. Its result can't be derived from its `.weight`."""

    module: torch.nn.Module
    outputs: int
    adapters: tuple[Adapter, ...] = ()
    scale: float = 1.0

    def __call__(self, x: Tensor, dtype: torch.dtype, context: Pass) -> Tensor:
        """The module gets a copy of x in `dtype`. A hook's edit of that reaches the projections that share x."""
        frame, given = context.frame, x.to(dtype, copy=True)
        if frame is None:
            return self.module(given)
        given = frame.spread(given)
        version, y = given._version, self.module(given)
        if given._version != version:
            x.copy_(frame.gather(given, x.shape[1]))
        return frame.gather(y, x.shape[1])


Projection = Plain | Foreign


def bare_weight(projection: Projection) -> Weight | None:
    """Its weight, if multiplying by that is all it does."""
    if isinstance(projection, Foreign) or projection.adapters or projection.split:
        return None
    return projection.weight if projection.bias is None and projection.scale == 1 else None


def _fusable(projections: Sequence[Projection]) -> list[Plain] | None:
    plain = [part for part in projections if isinstance(part, Plain) and not part.split]
    alike = all(part.weight.is_like(plain[0].weight) and part.order == plain[0].order for part in plain[1:])
    return plain if alike and len(plain) == len(projections) else None


def masked(lows: Tensor, context: Pass) -> Tensor:
    """The narrow results of some stacks (batch, T, stacks·rank), with zeros for all but each row's own adapters."""
    masks = context.adapter_masks
    assert masks is not None
    by_row = lows.view(len(masks), -1, masks.shape[2])
    return multiply(by_row, masks.expand(by_row.shape), context.backend).view(lows.shape)


def _narrowed(x: Tensor, adapters: Sequence[Adapter], context: Pass, *, norm: Norm | None) -> Sequence[Tensor]:
    """scale·down @ dropout(norm(x)) for each adapter. Without dropout they have one input, and take one launch."""
    downs = [Plain(adapter.down, scale=adapter.scale) for adapter in adapters]
    if all(adapter.dropout is None for adapter in adapters):
        lows = project(x, downs, context, norm=norm, dtype=torch.float32)
        if adapters[0].stacked:
            lows = masked(lows, context)
        return lows.split([part.outputs for part in downs], 2)
    normed = x if norm is None else norm(x, context)
    inputs = (normed if adapter.dropout is None else adapter.dropout(normed, context) for adapter in adapters)
    return [project(own, [down], context, dtype=torch.float32) for own, down in zip(inputs, downs, strict=True)]


def _biases(x: Tensor, projections: Sequence[Projection], context: Pass, *, norm: Norm | None) -> list[Tensor | None]:
    """Each projection's bias, with the results of its adapters added, token by token."""
    biases = [part.bias if isinstance(part, Plain) else None for part in projections]
    owned = [(index, adapter) for index, part in enumerate(projections) for adapter in part.adapters]
    if not owned:
        return biases
    kinds = [[each for each in owned if each[1].stacked == stacked] for stacked in (False, True)]
    for group in [kind[first : first + MAX_WEIGHTS] for kind in kinds for first in range(0, len(kind), MAX_WEIGHTS)]:
        narrow = _narrowed(x, [adapter for _, adapter in group], context, norm=norm)
        for (index, adapter), low in zip(group, narrow, strict=True):
            biases[index] = project(low, [Plain(adapter.up, bias=biases[index])], context, dtype=torch.float32)
    return biases


def project(
    x: Tensor,
    projections: Sequence[Projection],
    context: Pass,
    *,
    norm: Norm | None = None,
    activation: str = "none",
    gated: bool = False,
    gains: Tensor | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    aligned: bool = False,
) -> Tensor:
    """`ops.linear`, in one launch if the kernels can read all the weights together."""
    result = dtype or (context.dtype if residual is None else residual.dtype)
    first, alone = projections[0], len(projections) == 1 and activation == "none" and not gated and gains is None
    if alone and isinstance(first, Plain) and first.split:
        return _across_ranks(x, first, first.split, context, norm=norm, residual=residual, dtype=result)
    plain = _fusable(projections)
    if norm is not None and (plain is None or norm.weight is None or isinstance(norm, SharedNorm)):
        x, norm = norm(x, context), None
    biases = _biases(x, projections, context, norm=norm)
    if plain is not None:
        before = norm or NO_NORM
        return linear(
            x=x,
            weights=[part.weight for part in plain],
            dtype=result,
            norm_weight=before.weight,
            norm_bias=before.bias,
            eps=before.eps,
            groups=before.groups,
            center=before.center,
            factor=before.factor,
            offset=before.offset,
            biases=biases if any(bias is not None for bias in biases) else [],
            scales=[part.scale for part in plain] if any(part.scale != 1 for part in plain) else None,
            activation=activation,
            gated=gated,
            gains=gains,
            residual=residual,
            coarse=context.coarse,
            aligned=aligned,
            backend=context.backend,
        )

    def one(x: Tensor, part: Projection, bias: Tensor | None) -> Tensor:
        if isinstance(part, Plain):
            return project(
                x, [Plain(part.weight, bias=bias, scale=part.scale, split=part.split)], context, dtype=result
            )
        y = part(x, context.model_dtype, context).to(result, copy=True)  # a copy, since a hook may keep it
        y = y if bias is None else y + bias
        return y if part.scale == 1 else y * part.scale

    def one_by_one(x: Tensor) -> Tensor:
        parts = [one(x, part, bias) for part, bias in zip(projections, biases, strict=True)]
        return finish(parts, activation=activation, gated=gated, gains=gains, residual=residual).to(result).contiguous()

    outputs = sum([part.outputs for part in projections]) // (1 + gated)
    return in_python(one_by_one, [x], (*x.shape[:2], outputs))


def _across_ranks(
    x: Tensor,
    part: Plain,
    split: Split,
    context: Pass,
    *,
    norm: Norm | None,
    residual: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """A split projection, with one collective."""
    group, backend, inputs = split.group, context.backend, part.weight.inputs
    if not split.sums:
        y = gathered(project(x, [replace(part, split=None)], context, norm=norm, dtype=dtype), group, backend)
        return y if residual is None else add(cast(y, torch.float32, backend), residual, backend)
    if x.shape[2] != inputs:  # every rank has the whole input
        x, norm = (norm(x, context) if norm else x)[:, :, group.rank * inputs : (group.rank + 1) * inputs], None
    if not isinstance(norm, SharedNorm):
        own = None if group.rank else residual
        y = project(x, [part.share_of_sum(group)], context, norm=norm, residual=own, dtype=torch.float32)
        return cast(summed(y, group), dtype, backend)

    def combine(y: Tensor) -> Tensor:
        y = summed_and_renormalised(y, mean_square(x, None, norm.eps), group)
        y = y if part.bias is None else y + part.bias * part.scale
        return (y if residual is None else y + residual).to(dtype)

    y = project(x, [replace(part, split=None, bias=None)], context, norm=norm.local, dtype=torch.float32)
    return in_python(combine, [y], y.shape)


def add_back(x: Tensor, out: Projection, norm: Norm | None, residual: Tensor | None, context: Pass) -> Tensor:
    """A block's last projection, normalised if there is a `norm`, and added to the residual stream."""
    if norm is None:
        return project(x, [out], context, residual=residual)
    return norm(project(x, [out], context), context, residual=residual)
