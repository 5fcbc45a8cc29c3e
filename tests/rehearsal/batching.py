"""Checks continuous batching through the replayed step: answers equal stock's, and nothing is captured after warmup."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import fastdecode
from fastdecode.cache.layout import graph_bucket
from fastdecode.cache.paged import PagedStore
from fastdecode.engine.batch import random_numbers
from fastdecode.engine.row import Sampling
from fastdecode.engine.runner import Runner
from fastdecode.engine.scheduler import Scheduler
from fastdecode.measure.present import Row
from tests.rehearsal.verdicts import step_faults

LIMIT = 2e-3  # of a log-probability, and of a cumulative probability, in fp32
_PAGE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"


def store_config(slots: int, page_size: int, pages: int, **others: Any) -> ContinuousBatchingConfig:
    return ContinuousBatchingConfig(**{_PAGE: page_size}, max_requests_per_batch=slots, num_blocks=pages, **others)


def _requests(vocabulary: int, seed: int) -> list[dict[str, Any]]:
    """Five requests for four slots and six pages of 16 tokens. Most cross into a new page within a few steps."""
    chance = random.Random(seed)

    def text(length: int) -> list[int]:
        return chance.choices(range(3, vocabulary), k=length)

    shared, sampled = text(18), {"temperature": 0.8, "top_k": 12, "seed": seed}
    return [
        {"input_ids": shared + text(11), "max_new_tokens": 8},
        {"input_ids": shared + text(12), "max_new_tokens": 5, **sampled},
        {"input_ids": text(14), "max_new_tokens": 7},
        {"input_ids": text(1), "max_new_tokens": 2, **sampled},
        {"input_ids": text(15), "max_new_tokens": 7, **sampled},
    ]


def _after(note: Callable[..., object], method: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*arguments: Any) -> Any:
        note(*arguments)
        return method(*arguments)

    return noted


@contextmanager
def _watched() -> Iterator[tuple[Counter[str], list[Sampling]]]:
    """Counts what the workload is meant to cause, and notes each request's sampling settings as it arrives."""
    events: Counter[str] = Counter({"evictions": 0, "shared prefixes": 0, "steps queued ahead": 0})
    samplings: list[Sampling] = []
    notes = [
        (Scheduler, "add", lambda _, row: samplings.append(row.sampling)),
        (Scheduler, "evict", lambda *_: events.update(["evictions"])),
        (PagedStore, "fork", lambda *_: events.update(["shared prefixes"])),
        # Every step is run loaded. One that isn't queued ahead gets there through `run`.
        (Runner, "run_loaded", lambda *_: events.update(["steps queued ahead"])),
        (Runner, "run", lambda _, store, plan: events.subtract({"steps queued ahead": plan.kind == "step"})),
    ]
    with ExitStack() as stack:
        for owner, name, note in notes:
            stack.enter_context(mock.patch.object(owner, name, _after(note, getattr(owner, name))))
        yield events, samplings


@torch.no_grad()
def distance(stock: Any, output: Any, sampling: Sampling) -> float:
    """How far an answer is from stock's on the same text, without a cache: the worst token or log-probability.

    A greedy token must be the best, and a sampled one must lie where its random number falls.
    """
    start, tokens = len(output.prompt_ids), torch.tensor(output.generated_tokens)[:, None]
    text = torch.tensor([output.prompt_ids + output.generated_tokens[:-1]], device=stock.device)
    scores = stock(text, use_cache=False).logits[0, start - 1 :].cpu().double()
    if sampling.temperature:
        scores = (scores / sampling.temperature).where(scores >= scores.topk(sampling.top_k).values[:, -1:], -torch.inf)
    logprobs = scores.log_softmax(1)
    chosen = logprobs.gather(1, tokens)[:, 0]
    if sampling.temperature:
        drawn = random_numbers(np.array([sampling.seed]), start + np.arange(len(tokens)))
        upper = logprobs.exp().cumsum(1).gather(1, tokens)[:, 0]
        missed = torch.maximum(drawn - upper, upper - chosen.exp() - drawn)
    else:
        missed = logprobs.amax(1) - chosen
    return float(torch.maximum(missed, (torch.tensor(output.logprobs) - chosen).abs()).max())


def serve(manager: Any, requests: Sequence[dict[str, Any]]) -> list[Any]:
    """Run the requests to their end. They arrive during a pause, so that each run has the same schedule."""
    manager.start()
    with manager.pause():
        names = [manager.add_request(**request) for request in requests]
    manager.stop(keep_for_next_session=True)
    if error := manager.background_thread_status.fatal_error:
        raise error
    return [manager.get_result(name) for name in names]


def answers(model: Any, copies: int) -> Row:
    """Serve `copies` of the workload on a model that is patched to compile. It is unpatched afterwards."""
    slots, requests = 4 * copies, [each for seed in range(copies) for each in _requests(model.config.vocab_size, seed)]
    config = store_config(slots, page_size=16, pages=5 * copies + 1, return_logprobs=True)
    manager = model.init_continuous_batching(GenerationConfig(), config)
    manager.warmup()
    warm = fastdecode.explain(model).captures
    with _watched() as (events, samplings):
        outputs = serve(manager, requests)
    explanation = fastdecode.explain(model)
    print(explanation)
    model.destroy_cached_continuous_batching_manager()
    stock = fastdecode.unpatch(model)

    buckets = sorted({min(slots, graph_bucket(rows)) for rows in range(1, slots + 1)})
    steps = sorted((step.batch, step.sampled) for step in explanation.steps)
    lengths = [len(output.generated_tokens) for output in outputs]
    distances = [distance(stock, output, sampling) for output, sampling in zip(outputs, samplings, strict=True)]
    checks = {
        "a request failed or ended early": lengths == [request["max_new_tokens"] for request in requests],
        "an answer differs from stock's": all(each <= LIMIT for each in distances),
        "a step was captured after warmup": explanation.captures == warm,
        "the captures are not the buckets": steps == [(size, sampled) for size in buckets for sampled in (False, True)],
        **{f"the workload had no {event}": count > 0 for event, count in events.items()},
    }
    faults = step_faults(explanation, "torch.compile", on_gpu=True) + [text for text, met in checks.items() if not met]
    return {
        "requests": len(requests),
        **events,
        "buckets": ", ".join(map(str, buckets)),
        "captures": explanation.captures,
        "from stock's": max(distances),
        "faults": "; ".join(faults),
    }


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    from tests.rehearsal.graphs import stand_in_graphs

    with stand_in_graphs(), mock.patch("fastdecode.engine.runner.QUEUES_STEPS", ["cpu"]):
        yield
