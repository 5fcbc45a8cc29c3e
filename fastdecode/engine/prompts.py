"""Takes in a batch's first prompts, reading no prefix twice: neither within the batch, nor from call to call."""

import torch
from torch import Tensor

from fastdecode.engine.engine import Engine
from fastdecode.engine.prefill import set_positions
from fastdecode.engine.prefixes import MIN_TOKENS
from fastdecode.engine.session import Session
from fastdecode.engine.step import plain_modes


def _may_keep(engine: Engine, session: Session, longest: int) -> bool:
    """Past the limit of a RoPE that stretches, a token's state depends on the length of the whole text."""
    usual = engine.prefixes.budget > 0 and session.layout == engine.layout
    return usual and not engine.decoder.stretches(longest) and not engine.hooked


def _from_snapshots(engine: Engine, session: Session, ids: Tensor, real: Tensor) -> Tensor:
    prefixes, texts = engine.prefixes, [row[mask].numpy() for row, mask in zip(ids, real, strict=True)]
    epoch = prefixes.drop_if_stale()
    matches = [prefixes.match(text) for text in texts]
    state = session.reserve(max(map(len, texts)))
    for row, match in enumerate(matches):
        prefixes.restore(match, state, row)
    session.set_lengths([match.usable for match in matches])
    engine.report.reused_tokens += sum(session.lengths)

    def feed_up_to(lengths: list[int]) -> Tensor | None:
        place = real.cumsum(1)
        low, high = (torch.tensor(each, device="cpu")[:, None] for each in (session.lengths, lengths))
        new = real & (place > low) & (place <= high)
        return session.feed(engine, ids, new) if new.any() else None

    # Where a prompt parts from an earlier text, the next one is likely to part too.
    forks = [match.shared if match.shared >= match.usable + MIN_TOKENS else match.usable for match in matches]
    feed_up_to(forks)
    for row, match in enumerate(matches):
        if forks[row] > match.usable:
            prefixes.save(epoch, texts[row][: forks[row]], state, row)
    logits = feed_up_to([len(text) for text in texts])
    if logits is None:
        logits = torch.zeros_like(state.buffers.logits)[:, None]
    for row, (text, match) in enumerate(zip(texts, matches, strict=True)):
        if match.snapshot and match.snapshot.logits is not None and match.usable == len(text):
            logits[row] = match.snapshot.logits
        else:
            prefixes.save(epoch, text, state, row, logits[row])
    return logits


def _take_in_distinct(engine: Engine, session: Session, ids: Tensor, real: Tensor) -> Tensor:
    if _may_keep(engine, session, int(real.sum(1).max())):
        return _from_snapshots(engine, session, ids, real)
    return session.feed(engine, ids, real)


def take_in(engine: Engine, session: Session, ids: Tensor, real: Tensor) -> Tensor:
    """`Session.feed`, for an empty session and the last column's logits."""
    if engine.hooked:
        return session.feed(engine, ids, real)
    ids = ids.cpu()
    numbers: dict[bytes, int] = {}
    rows = [numbers.setdefault(row[mask].numpy().tobytes(), len(numbers)) for row, mask in zip(ids, real, strict=True)]
    with plain_modes(engine.layout.device):
        if len(numbers) == len(rows):
            logits = _take_in_distinct(engine, session, ids, real)
        else:
            firsts = [rows.index(number) for number in numbers.values()]
            distinct = Session(session.layout, len(numbers), engine.pool)
            logits = _take_in_distinct(engine, distinct, ids[firsts], real[firsts])[rows]
            session.reserve(max(1, distinct.longest)).copy_from(
                distinct.state, distinct.longest, torch.tensor(rows, device="cpu")
            )
            session.lengths = [distinct.lengths[row] for row in rows]
        set_positions(engine.decoder, session.state, session.lengths)
    return logits


def keep_texts(engine: Engine, session: Session, ids: Tensor, real: Tensor, epoch: int) -> None:
    """Keep a snapshot of each row, whose state holds the `real` ones of its `ids`. `epoch` is that of the prompts."""
    if _may_keep(engine, session, session.longest):
        with plain_modes(engine.layout.device):
            for row, (tokens, mask) in enumerate(zip(ids, real, strict=True)):
                engine.prefixes.save(epoch, tokens[mask].numpy(), session.state, row)
