"""The choice between plain and dependent launches, with the stand-in for graphs and planted variants of the step."""

import itertools
import warnings
from types import SimpleNamespace

import pytest
import torch

import fastdecode
from fastdecode.engine import dependent, runner, selfcheck
from tests.models import assert_matches_oracle, generate, pair, prompts
from tests.support import TRITON

pytestmark = [*TRITON.marks]
CARD = torch.device("cuda")


@pytest.fixture
def card(monkeypatch):
    """A plain step takes 2 ms of its clock, and a dependent one `cost`, after which it runs `fault(batch)`."""
    from bench.rehearsal import graphs
    from fastdecode.kernels import launch

    card = SimpleNamespace(clock=torch.zeros((), dtype=torch.float64), cost=1, fault=lambda batch: None, tried=0)
    decode, why_unavailable, record = runner.decode, dependent.why_unavailable, graphs._record

    def record_reference_ops(function):
        """Unlike kernels they run while they are recorded, so the first replay is left out."""
        (nodes, result), replays = record(function), itertools.count()
        return [lambda: next(replays) and [node() for node in nodes]], result

    def planted(decoder, layers, batch, context, sampled):
        decode(decoder, layers, batch, context, sampled)
        card.clock.add_(card.cost if launch._dependent.get() else 2)
        if launch._dependent.get():
            card.tried += 1
            card.fault(batch)

    monkeypatch.setattr(runner, "decode", planted)
    monkeypatch.setattr(selfcheck, "time", SimpleNamespace(perf_counter=lambda: card.clock.item() / 1000))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(dependent, "why_unavailable", lambda *_, traced: why_unavailable("triton", CARD, traced))
    monkeypatch.setattr(graphs, "_record", record_reference_ops)
    monkeypatch.delenv(dependent.SWITCH, raising=False)
    with graphs.stand_in_graphs(), warnings.catch_warnings():
        warnings.filterwarnings("error", "fastdecode")
        yield card


def strict_pair():
    return pair("nemotron_h", {"hybrid_override_pattern": "M"}, backend="reference", compile=True, strict=True)


def cost_of_a_step(card, model, stock, *lengths):
    """Also holds the model to the oracle, in the call that captures the step and in the next."""
    for _ in range(2):
        began, batch = card.clock.item(), prompts(*lengths)
        assert_matches_oracle(generate(model, batch, 3, output_logits=True), stock, batch["attention_mask"])
    report = fastdecode.explain(model)
    assert not report.fallbacks and all(step.graph for step in report.steps)
    return (card.clock.item() - began) / 2


def last_bit(batch):
    batch.logits.view(torch.int32).bitwise_xor_(1)


def refuse(batch):
    raise RuntimeError("the driver refused")


def exhaust(batch):
    raise torch.OutOfMemoryError("no room")


def test_it_is_kept_if_equal_and_faster_and_only_the_first_step_is_timed(card):
    model, stock = strict_pair()
    generate(model, prompts(4), 1)
    assert not card.tried  # the first token doesn't wait for it
    assert cost_of_a_step(card, model, stock, 4) == 1
    card.cost = 3
    assert cost_of_a_step(card, model, stock, 4, 2) == 3
    report = fastdecode.explain(model)
    assert report.dependent_launch and (report.captures, report.compilations) == (2, 2)
    assert "dependent, because a step took 1.000 ms with dependent launch and 2.000 ms without" in report


@pytest.mark.parametrize(
    ("planted", "reason"),
    [
        ({"cost": 1.99}, "a step took 1.990 ms with dependent launch and 2.000 ms without"),
        ({"cost": 3}, "a step took 3.000 ms"),
        ({"fault": last_bit}, "dependent launch gave other results"),
        ({"fault": refuse}, "dependent launch failed (RuntimeError: the driver refused)"),
        ({"fault": exhaust}, "dependent launch failed (OutOfMemoryError: no room)"),
    ],
    ids=["no faster", "slower", "unequal", "raising", "out of memory"],
)
def test_otherwise_it_is_dropped_without_a_warning_and_never_tried_again(planted, reason, card):
    vars(card).update(planted)
    model, stock = strict_pair()
    assert cost_of_a_step(card, model, stock, 4) == 2
    tried = card.tried
    generate(model, prompts(4, 2), 2)
    report = fastdecode.explain(model)
    assert card.tried == tried and not report.dependent_launch and f"plain, because {reason}" in report


def test_a_difference_in_one_late_replay_of_a_later_step_rules_it_out_for_all_steps(card):
    model, stock = strict_pair()
    assert cost_of_a_step(card, model, stock, 4) == 1
    calls = torch.zeros((), dtype=torch.int32)
    card.fault = lambda batch: batch.logits.view(torch.int32).bitwise_xor_(calls.add_(1) == 8)
    generate(model, prompts(4), 2, do_sample=True)
    assert "plain, because dependent launch gave other results" in fastdecode.explain(model)
    assert cost_of_a_step(card, model, stock, 4) == 2 and fastdecode.explain(model).captures == 2


def test_the_environment_turns_it_off(card, monkeypatch):
    monkeypatch.setenv(dependent.SWITCH, "0")
    assert cost_of_a_step(card, *strict_pair(), 4) == 2 and not card.tried
    assert dependent.why_unavailable(traced=False) == "FASTDECODE_DEPENDENT_LAUNCH is 0"


def test_it_needs_sm_90_and_a_step_that_calls_no_module(monkeypatch):
    monkeypatch.delenv(dependent.SWITCH, raising=False)
    for capability, available in (((8, 9), False), ((9, 0), True), ((12, 0), True)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, found=capability: found)
        assert (dependent.why_unavailable("triton", CARD, traced=False) is None) == available
    assert dependent.why_unavailable("triton", CARD, traced=True)
    assert dependent.why_unavailable("reference", CARD, traced=False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert dependent.why_unavailable("triton", CARD, traced=False)
