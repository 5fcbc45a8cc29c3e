"""Chooses each token's experts, on the device."""

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import FLOAT32, Check, wide
from fastdecode.ops.registry import register, triton_kernels

_LOWEST = -3e38


def _best(ranks: Tensor, count: int) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)[..., :count]


def reference(
    *,
    logits: Tensor,
    bias: Tensor | None,
    choices: int,
    softmax: bool,
    groups: int,
    kept_groups: int,
    normalise: bool,
    scale: float,
    eps: float = 1e-20,
    gains: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = wide(logits).softmax(-1) if softmax else wide(logits).sigmoid()
    ranks = scores if bias is None else scores + bias
    unranked = ranks.isnan().any(-1, keepdim=True)
    ranks = ranks.where(ranks > _LOWEST, _LOWEST)
    if kept_groups < groups:
        grouped = ranks.unflatten(-1, (groups, -1))
        totals = grouped.topk(2).values.sum(-1)
        kept = torch.zeros_like(totals, dtype=torch.bool).scatter(-1, _best(totals, kept_groups), True)
        ranks = grouped.where(kept[..., None], _LOWEST).flatten(-2)
    ids = _best(ranks, choices)
    shares = scores.gather(-1, ids).masked_fill(unranked, torch.nan)
    if normalise:
        shares = shares / (shares.sum(-1, keepdim=True) + eps)
    shares = shares if gains is None else shares * gains[ids]
    return ids.int().contiguous(), (shares * scale).contiguous()


def _fake(logits: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:2], choices)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)


@register(fake=_fake)
def route(
    *,
    logits: Tensor,
    bias: Tensor | None,
    choices: int,
    softmax: bool,
    groups: int,
    kept_groups: int,
    normalise: bool,
    scale: float,
    eps: float = 1e-20,
    gains: Tensor | None = None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The `choices` best experts of each token, best first, and their shares: both (batch, T, choices).

    logits: (batch, T, experts). Scores are their softmax or their sigmoid. Experts rank by score + bias (experts,),
    the lower number winning a tie. Of `groups` equal groups, only the `kept_groups` whose two best rank highest take
    part. A share is a score times `scale` and its expert's entry in `gains`, divided by the sum of the chosen scores
    and `eps` if `normalise`.

    If any of a token's ranks is NaN, all of its shares are NaN, so the fault reaches its result. Its ids stay valid.
    """
    check = Check("route", logits, backend)
    check.tensor("logits", logits, ("batch", "T", "experts"), FLOAT32, "contiguous")
    experts = logits.shape[2]
    check.tensor("bias", bias, (experts,))
    check.tensor("gains", gains, (experts,))
    check.that(groups > 0 and experts % groups == 0, f"the groups must divide the {experts} experts, got {groups}")
    check.that(1 <= kept_groups <= groups, f"expected 1 to {groups} kept groups, got {kept_groups}")
    check.that(kept_groups == groups or experts >= 2 * groups, f"a group needs two experts, got {experts // groups}")
    most = experts // groups * kept_groups
    check.that(1 <= choices <= most, f"expected 1 to {most} choices, got {choices}")
    if backend == "native":
        shape = (*logits.shape[:2], choices)
        ids, shares = native.empty(shape).view(torch.int32), native.empty(shape)
        native.call("route", ids, [shares, logits, bias, gains], [softmax, groups, kept_groups, normalise, scale, eps])
        return ids, shares
    run = triton_kernels("route").route if backend == "triton" else reference
    return run(
        logits=logits,
        bias=bias,
        choices=choices,
        softmax=softmax,
        groups=groups,
        kept_groups=kept_groups,
        normalise=normalise,
        scale=scale,
        eps=eps,
        gains=gains,
    )
