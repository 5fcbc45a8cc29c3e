"""Chooses the next token and notices the end of a row, all on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdecode import native
from fastdecode.ops.checks import FLOAT32, INT32, Check
from fastdecode.ops.registry import runs_natively

NO_TOKEN = -1  # sampled from logits that hold NaN or infinity, or that rule out every token
_SCANNED = 512


def _running_sum(x: Tensor) -> Tensor:
    """cumsum in two levels. Inductor splits one long scan over programs, and then fails to fuse it with a reduction."""
    within = F.pad(x, (0, -x.shape[1] % _SCANNED)).view(len(x), -1, _SCANNED).cumsum(2)
    before = F.pad(within[:, :-1, -1], (1, 0)).cumsum(1)
    return (within + before[:, :, None]).flatten(1)[:, : x.shape[1]]


def _sample(logits: Tensor, settings: Tensor, uniform: Tensor) -> Tensor:
    temperature, top_k, top_p, min_p = settings.unbind()
    vocabulary = logits.shape[1]
    ordered = logits.sort(descending=True).values
    peak = ordered[:, :1]
    last = (top_k.where(top_k >= 1, vocabulary).clamp(max=vocabulary).long() - 1).expand(peak.shape)
    mass = ((ordered - peak) / temperature).exp().where(ordered >= ordered.gather(1, last), 0)
    running = _running_sum(mass)
    kept = (mass > 0) & (mass >= min_p) & ((running - mass < top_p * running[:, -1:]) | (top_p >= 1))
    floor = ordered.where(kept, peak).amin(1, keepdim=True)

    weights = ((logits - peak) / temperature).exp().where(logits >= floor, 0)
    running = _running_sum(weights)
    # A parallel sum need not be monotonic, so a token without weight is ruled out explicitly.
    passed = (running > uniform[:, None] * running[:, -1:]) & (weights > 0)
    first = torch.arange(vocabulary, device=logits.device).where(passed, vocabulary).amin(1)
    return first.where(first < vocabulary, logits.argmax(1)).where(peak[:, 0].isfinite(), NO_TOKEN)


def pick(
    tokens: Tensor,
    logits: Tensor,
    active: Tensor,
    lengths: Tensor,
    stops: Tensor,
    min_lengths: Tensor,
    settings: Tensor,
    uniform: Tensor | None,
    backend: str,
) -> None:
    """Write each active row's next token to `tokens` (batch, 1), and clear `active` (batch,) where it is a stop.

    logits: (batch, vocabulary). stops: (vocabulary,) booleans, ruled out while lengths < min_lengths, both (batch,).
    Greedy without `uniform` (batch,). With it, the token is where `uniform` falls in the cumulative distribution,
    taken in the vocabulary's order, after `settings`: temperature, top-k (0 for none), top-p and min-p, applied in
    that order as in transformers. Tokens that tie at a cut are all kept.
    """
    if runs_natively(backend):
        check = Check("pick", logits, backend)
        check.tensor("logits", logits, ("batch", "vocabulary"), FLOAT32)
        batch, vocabulary = logits.shape
        check.tensor("tokens", tokens, (batch, 1), (torch.int64,))
        for name, tensor in (("active", active), ("lengths", lengths), ("min_lengths", min_lengths)):
            check.tensor(name, tensor, (batch,), INT32)
        check.tensor("stops", stops, (vocabulary,), (torch.bool,))
        check.tensor("settings", settings, (4,), FLOAT32)
        check.tensor("uniform", uniform, (batch,), FLOAT32)
        native.call("pick", tokens, [logits, active, lengths, stops, min_lengths, settings, uniform])
        return
    logits = logits.masked_fill(stops & (lengths < min_lengths)[:, None], -torch.inf)
    chosen = logits.argmax(1) if uniform is None else _sample(logits, settings, uniform)
    running = active > 0
    tokens.copy_(chosen.where(running, tokens[:, 0])[:, None])
    active.copy_(running & (chosen >= 0) & ~stops[chosen.clamp(min=0)])
