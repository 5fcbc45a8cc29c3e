"""Compares kernels and captured steps with the reference ops, on the user's own device and weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.state import State
from fastdecode.engine.capture import Replay
from fastdecode.engine.prefill import set_positions
from fastdecode.engine.step import pick_next, step
from fastdecode.engine.verify import Verifier

PROMPT_TOKENS = 150  # several blocks of keys, and several chunks of a scan
REPLAYS = 3  # torch warms a graph up, records it, and only then replays it


class Mismatch(RuntimeError):
    pass


def _compare(what: str, actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Rounding differs between backends and grows with depth. A faulty kernel is off by about 100%."""
    limit = 0.01 if dtype == torch.float32 else 0.2
    for ours, theirs in zip(actual, expected, strict=True):
        finite = theirs.isfinite()  # fp16 can overflow in any implementation
        ours, theirs = ours.float().where(finite, 0), theirs.float().where(finite, 0)
        error = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-20))
        if not error <= limit:
            raise Mismatch(f"{what} differ from the reference ops' by {error:.0%}")


def _ids(state: State, tokens: int, decoder: Decoder) -> Tensor:
    ids = torch.arange(state.batch * tokens, device=state.layout.device).view(state.batch, tokens)
    return (ids * 7919 + 13) % decoder.embedding.outputs


def _scratch(decoder: Decoder, like: State | None, tokens: int) -> State:
    state = State(decoder.layout(), like.batch if like else 2, tokens)
    for tensor in state.filled(tokens):
        tensor.zero_()
    set_positions(decoder, state, [tokens])
    return state


def check_kernels(decoder: Decoder, now: Pass) -> None:
    """Raise unless a padded prompt and one more token give the reference's logits and state."""

    def outcome(now: Pass) -> list[Tensor]:
        state = _scratch(decoder, None, PROMPT_TOKENS + 1)
        buffers = state.buffers
        counts = buffers.lengths.new_tensor([PROMPT_TOKENS, PROMPT_TOKENS // 3])
        decoder.run(decoder.embed(_ids(state, PROMPT_TOKENS, decoder), now), buffers, counts, now)
        buffers.tokens.copy_(_ids(state, 1, decoder))
        buffers.active.fill_(1)
        return [step(decoder, buffers, now, False), *state.filled(PROMPT_TOKENS + 1)]

    actual, expected = outcome(now), outcome(replace(now, backend="reference"))
    _compare(f"the {now.backend} kernels' results", actual, expected, decoder.layout().dtype)


@contextmanager
def as_scratch(decoder: Decoder, state: State) -> Iterator[int]:
    """Lend a state's own addresses to trial steps, and restore it afterwards. Yields how many slots they may use."""
    slots = min(PROMPT_TOKENS, state.capacity)
    lent = [*state.filled(slots), *state.buffers.controls()]
    saved = [tensor.clone() for tensor in lent]
    try:
        for tensor in lent:
            tensor.zero_()
        state.buffers.active.fill_(1)
        set_positions(decoder, state, [slots])
        yield slots
    finally:
        for tensor, content in zip(lent, saved, strict=True):
            tensor.copy_(content)


def _twin_on_noise(decoder: Decoder, state: State, slots: int, room: int) -> State:
    """Fill a lent state with noise, up to `room` tokens from its end, and return a copy of it."""
    buffers = state.buffers
    generator = torch.Generator(state.layout.device).manual_seed(0)  # the user's random numbers stay untouched
    for tensor in state.filled(slots):
        tensor.normal_(std=0.1, generator=generator)
    buffers.lengths.fill_(max(0, slots - room))
    buffers.settings.copy_(buffers.settings.new_tensor([1.0, 2, 1.0, 0.0]))
    buffers.uniform.fill_(0.999)
    twin = _scratch(decoder, state, slots)
    twin.copy_from(state, slots)
    return twin


def check_verifier(verifier: Verifier, decoder: Decoder, state: State, slots: int, now: Pass, sampled: bool) -> None:
    """Raise unless trials on a lent state, and commits of a part of each, equal the reference's plain steps."""
    drafts, reference = verifier.drafts, replace(now, backend="reference")
    width, rows = min(drafts.tokens.shape[1], slots), range(state.batch)
    for replay in range(REPLAYS):
        twin, ids = _twin_on_noise(decoder, state, slots, width), _ids(state, width + replay, decoder)[:, replay:]
        counts = [width - (row + replay) % width for row in rows]
        drafts.uniform.fill_(0.999)
        logits, picks = verifier.run(ids.tolist(), [0] * state.batch, False), drafts.picks.view(state.batch, -1)
        verifier.keep(counts)
        for place in range(max(counts)):
            kept = [row for row in rows if place < counts[row]]
            active = torch.tensor([place < count for count in counts], device="cpu")
            twin.buffers.tokens.copy_(ids[:, place, None])
            twin.buffers.active.copy_(active)
            expected = step(decoder, twin.buffers, reference, sampled)
            _compare("the verifying step's logits", [logits[kept, place]], [expected[kept]], state.layout.dtype)
            twin.buffers.active.copy_(active)
            pick_next(logits[:, place], twin.buffers, reference, sampled)
            if not picks[kept, place].equal(twin.buffers.tokens[kept, 0]):
                raise Mismatch("the verifying step's tokens differ from the reference ops'")
        if not state.buffers.lengths.equal(twin.buffers.lengths):
            raise Mismatch("the verifying step's lengths differ from the reference ops'")
        _compare("the verifying step's states", state.filled(slots), twin.filled(slots), state.layout.dtype)


def check_replay(replay: Replay, decoder: Decoder, state: State, slots: int, now: Pass, sampled: bool) -> None:
    """Raise unless replays on a lent state give the reference's logits, state and tokens."""
    buffers, twin = state.buffers, _twin_on_noise(decoder, state, slots, REPLAYS)
    reference = replace(now, backend="reference")
    for ids in _ids(state, min(REPLAYS, slots), decoder).split(1, dim=1):
        for each in (buffers, twin.buffers):
            each.tokens.copy_(ids)
            each.active.fill_(1)
        logits = replay()
        expected = step(decoder, twin.buffers, reference, sampled)
        _compare("the captured step's logits", [logits], [expected], state.layout.dtype)
        twin.buffers.active.fill_(1)
        pick_next(logits, twin.buffers, reference, sampled)  # from the same logits, so that a near tie can't matter
        if not (buffers.tokens.equal(twin.buffers.tokens) and buffers.lengths.equal(twin.buffers.lengths)):
            raise Mismatch("the captured step's tokens or lengths differ from the reference ops'")
    _compare("the captured step's states", state.filled(slots), twin.filled(slots), state.layout.dtype)
