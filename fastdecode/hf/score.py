"""`score`: the log-probability of each token of given texts."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from fastdecode.blocks.decoder import walk
from fastdecode.engine.runner import Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.engine.scoring import UNWANTED, Head, Scores, hidden_states, score_texts
from fastdecode.errors import Obstacle
from fastdecode.guard.overrides import has_hooks
from fastdecode.hf import inputs
from fastdecode.hf.runtime import STOCK, Use, inner_model, on_all_ranks, runtime_of
from fastdecode.hf.state.ledger import Ledger
from fastdecode.ops.modes import plain_modes


@overload
def score(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    wanted: Tensor | None = None,
    return_greedy: Literal[False] = False,
) -> Tensor: ...


@overload
def score(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    wanted: Tensor | None = None,
    return_greedy: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@on_all_ranks
def score(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    wanted: Tensor | None = None,
    return_greedy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each token's log-probability, given the real tokens before it: fp32 (batch, columns), without gradients.

    It is 0 at padding, which may be anywhere, and at each row's first real token.

    wanted: a mask of the tokens to score. The others get 0, and cost no logits.
    return_greedy: also return whether each scored token was the model's most likely one.
    """
    inner = inner_model(model)
    if STOCK not in vars(type(inner)):
        raise ValueError("fastdecode: score needs a patched model: call fastdecode.patch(model) first")
    _check_ids(input_ids)
    real = _read_mask("attention_mask", attention_mask, input_ids)
    scored = real & (real.cumsum(1) > 1) & _read_mask("wanted", wanted, input_ids)
    ids = input_ids.to("cpu", torch.int64)
    inputs.check_ids(ids.where(real, 0), inner.config.get_text_config().vocab_size)
    texts = Ledger.of(ids, real).tokens(real)
    # A token is scored at the position of the real token before it.
    rows, columns = scored.nonzero().T
    positions = real.cumsum(1)[rows, columns] - 2
    targets = np.full((len(ids), max(map(len, texts))), UNWANTED)
    targets[rows.numpy(), positions.numpy()] = ids[rows, columns].numpy()
    try:
        runner = runtime_of(inner).runner_for(model, Use.SCORE)
        scores = Scores(targets, runner.layout.device, return_greedy)
        fill(inner, runner, texts, scores, real)
    except Obstacle as obstacle:
        runtime_of(inner).report.fall_back(str(obstacle))
        scores = Scores(targets, input_ids.device, return_greedy)
        _through_stock(model, ids, real, scores)

    def in_columns(values: Tensor) -> Tensor:
        result = values.new_zeros(ids.shape, device=input_ids.device)
        result[rows, columns] = values[rows, positions].to(input_ids.device)
        return result

    logprobs = in_columns(scores.logprobs)
    return logprobs if scores.greedy is None else (logprobs, in_columns(scores.greedy))


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _check_ids(ids: Any) -> None:
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"fastdecode: input_ids must be an integer tensor (batch, tokens), got {_described(ids)}")
    inputs.check_shapes(ids, None, 0)


def _read_mask(name: str, mask: Any, ids: Tensor) -> Tensor:
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        raise ValueError(f"fastdecode: {name} must be a tensor of shape {tuple(ids.shape)}, got {_described(mask)}")
    if mask is not None and ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"fastdecode: {name} must hold only 0 and 1")
    return inputs.read_mask(mask, *ids.shape)


def fill(inner: Any, runner: Runner, texts: Sequence[list[int]], scores: Scores, real: Tensor | None = None) -> None:
    """Score on the fast path. `real` is the batch's mask, for hooks to see. Without it the texts have one length."""
    runtime, longest = runtime_of(inner), max(map(len, texts))
    if longest > (limit := runtime.options.max_length or longest):
        raise ValueError(
            f"fastdecode: a text has {longest:,} tokens, beyond the max_length={limit:,} given to patch. Shorten it, "
            "or patch with a larger max_length or none."
        )
    for ids, table in (([max(text, default=0) for text in texts], "embedding"), (scores.targets.clip(0), "head")):
        inputs.check_ids(torch.from_numpy(np.append(ids, 0)), getattr(runner.decoder, table).outputs)
    with plain_modes(runner.layout.device):
        if runner.hooked and longest:
            _in_one_prefill(runner, texts, scores, real)
        else:
            score_texts(runner, texts, scores, runtime.options.max_length)
    runtime.report.fast_calls += 1


def _in_one_prefill(runner: Runner, texts: Sequence[list[int]], scores: Scores, real: Tensor | None) -> None:
    """Score in one pass, so that hooks see the whole batch once. So does the head, if it calls a module."""
    real = inputs.read_mask(real, len(texts), len(texts[0]) if real is None else real.shape[1])
    ids = torch.zeros_like(real, dtype=torch.int64)
    ids[real] = ids.new_tensor([token for text in texts for token in text])
    calls_head = any(isinstance(part, torch.nn.Module) for part in walk(runner.decoder.head))
    if calls_head and not real.all():
        raise Obstacle("the head has a forward hook, which would see a padded batch in another layout")
    rows = inputs.read_turn(runner, Ledger.empty(len(texts)), ids, {"attention_mask": real}).rows()
    positions = torch.arange(max(map(len, texts)), device="cpu").expand(len(rows), -1)
    store = runner.pool.take(len(rows), ids.shape[1])
    hidden = hidden_states(Scheduler(runner, store, rows), positions)
    runner.pool.give_back(store)
    if calls_head:
        for text, logits in enumerate(runner.logits(hidden)):
            scores.note_whole(text, logits)
        return
    head = Head(runner, scores)
    for text, found in enumerate(hidden):
        head.add(np.array([text]), 0, found)
    head.flush()


@torch.no_grad()
def _through_stock(model: Any, ids: Tensor, real: Tensor, scores: Scores) -> None:
    """Score with stock code: row by row, since it lets gaps into the state, unless a hook may need the batch."""
    inner = inner_model(model)
    parameters = inspect.signature(inner.forward).parameters

    def logits(ids: Tensor, **masks: Tensor) -> Tensor:
        given = {name: each.to(inner.device) for name, each in ({"input_ids": ids} | masks).items()}
        options = {name: value for name, value in (("use_cache", False), ("return_dict", True)) if name in parameters}
        return model(**given, **options).logits[:, -ids.shape[1] :]  # prompt learning puts its own tokens first

    has_gaps = bool(((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any())
    if any(map(has_hooks, model.modules())) and (real.all() or ("attention_mask" in parameters and not has_gaps)):
        masks = {"attention_mask": real.long(), "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
        known = (ids >= 0) & (ids < inner.config.get_text_config().vocab_size)
        whole = logits(ids.where(known, 0), **{name: each for name, each in masks.items() if name in parameters})
        for text, found in enumerate(whole):
            scores.note_whole(text, found[real[text]])
        return
    for text in np.flatnonzero((scores.targets != UNWANTED).any(1)).tolist():
        scores.note_whole(text, logits(ids[text, real[text]][None])[0])
