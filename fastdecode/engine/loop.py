"""The token loop in which each step picks its own next token, so that the host only watches."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.engine.capture import draw
from fastdecode.engine.engine import Engine
from fastdecode.engine.kernelcheck import Shape
from fastdecode.engine.prefill import set_positions
from fastdecode.engine.session import Session
from fastdecode.engine.step import pick_next, plain_modes
from fastdecode.ops.pick import SEEN, STOP


@dataclass(frozen=True)
class Rules:
    """How `ops.pick` chooses. They are data on the device, so changing them captures nothing, `sampled` aside."""

    sampled: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalised: Tensor | None = None  # (batch, any): the ids that count as seen from the start, or -1
    stops: tuple[int, ...] = ()
    min_new_tokens: int = 0


def first_pick(engine: Engine, session: Session, logits: Tensor, rules: Rules) -> Tensor:
    """Put the rules on the device, and pick every row's token (batch, 1) from `logits` (batch, vocabulary)."""
    buffers, vocabulary = session.state.buffers, engine.layout.vocabulary
    with plain_modes(engine.layout.device):
        settings = [rules.temperature, min(rules.top_k, vocabulary), rules.top_p, rules.min_p, rules.repetition_penalty]
        buffers.settings.copy_(buffers.settings.new_tensor(settings))
        buffers.marks.zero_()
        if rules.penalised is not None:
            ids = rules.penalised.to(buffers.marks.device, torch.int64)
            rows, columns = ((ids >= 0) & (ids < vocabulary)).nonzero(as_tuple=True)
            buffers.marks[rows, ids[rows, columns]] = SEEN
        if stops := [token for token in rules.stops if 0 <= token < vocabulary]:
            buffers.marks[:, stops] |= STOP
        torch.add(buffers.lengths, min(rules.min_new_tokens, 1 << 30), out=buffers.min_lengths)
        buffers.active.fill_(1)
        if rules.sampled:
            draw(buffers.uniform)
        now = engine.checked(Shape(session.state.batch))
        pick_next(logits.to(engine.layout.device, torch.float32).contiguous(), buffers, now, rules.sampled)
    return buffers.tokens


def _read_later(tokens: Tensor) -> Callable[[], list[int]]:
    """Start copying tokens to the host. The result waits for that copy alone, not for the steps queued behind it."""
    if not tokens.is_cuda:
        return tokens[:, 0].tolist().copy
    host = torch.empty(len(tokens), dtype=tokens.dtype, device="cpu", pin_memory=True)
    host.copy_(tokens[:, 0], non_blocking=True)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tokens.device))

    def read() -> list[int]:
        copied.synchronize()
        return host.tolist()

    return read


def chain(
    engine: Engine, session: Session, logits: Tensor, rules: Rules, budget: int, ahead: bool
) -> Generator[list[int], None, None]:
    """Yield up to `budget` tokens for each row, starting from the prompt's `logits`. Close it to stop sooner.

    A row's last token is never taken into the state, and a row that has stopped repeats that token. With `ahead`,
    the next step is queued before a token is read; a row may then end only at a stop token or at the budget.
    """
    longest = session.longest

    def queue_step(done: int) -> None:
        with plain_modes(engine.layout.device):
            if not session.state.holds(longest + done):
                set_positions(engine.decoder, session.reserve(longest + done, budget - done), session.lengths)
            engine.step(session.state, rules.sampled)

    first_pick(engine, session, logits, rules)
    session.interrupted = True
    try:
        for done in range(1, budget + 1):
            read = _read_later(session.state.buffers.tokens)
            # No token waits for a capture.
            early = ahead and session.state.holds(longest + done) and engine.has_captured(session.state, rules.sampled)
            if early and done < budget:
                queue_step(done)
            yield read()
            if not early and done < budget:
                queue_step(done)
    except GeneratorExit:
        pass
    session.lengths, session.interrupted = session.state.buffers.lengths.tolist(), False


def retire(session: Session, rows: Sequence[int]) -> None:
    """End rows of a chain for a reason that the device doesn't know."""
    session.state.buffers.active[list(rows)] = 0
