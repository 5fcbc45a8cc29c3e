"""A call that nobody watches: the rows generate by themselves, and their tokens become columns."""

from collections.abc import Sequence

from fastdecode.cache.store import Store
from fastdecode.engine.row import Row, Sampling
from fastdecode.engine.scheduler import Scheduler
from fastdecode.hf.generation.call import Call
from fastdecode.hf.generation.columns import Columns


def _decode(call: Call, columns: Columns, samplings: Sequence[Sampling], store: Store, rows: list[Row]) -> None:
    for row, sampling in zip(rows, samplings, strict=True):
        row.sampling = sampling
        row.ends = columns.stop_rule(row)
        row.logprobs = columns.logprobs[row.slot]
    drafter = call.drafter(rows) if call.drafter else None
    scheduler = Scheduler(call.runner, store, rows, prefixes=call.prefixes, drafter=drafter, runs_ahead=True)
    while not columns.done:
        scheduler.step()
        while picks := columns.next_picks(rows):
            columns.add(picks)


def run(call: Call, columns: Columns, samplings: Sequence[Sampling]) -> None:
    """Generate with the rows' `samplings`, which have the effect of all of the call's processors."""
    if call.cache is not None:
        texts = call.texts

        def extend_cache() -> None:
            prompt = texts.begin(call.turn, call.budget)
            _decode(call, columns, samplings, texts.store, texts.rows)
            texts.follow(prompt + columns.ledger(0, len(columns) - 1))

        call.serve(extend_cache, only_appends=True)
        return
    rows = call.turn.rows(call.budget)
    store = call.runner.pool.take(len(rows), max(len(row.tokens) for row in rows), call.budget)
    try:
        _decode(call, columns, samplings, store, rows)
    finally:
        call.runner.pool.give_back(store)
