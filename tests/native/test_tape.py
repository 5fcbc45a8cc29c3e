"""The tape, and the choice of build."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastdecode
from fastdecode import families
from fastdecode.engine.graphs.capture import Taped
from fastdecode.engine.row import Row
from fastdecode.engine.scheduler import Scheduler
from fastdecode.engine.steps import decode
from fastdecode.hf.runtime import runtime_of
from fastdecode.native import library
from tests.models import CONFIGS, assert_matches_oracle, generate, pair, prompts
from tests.rehearsal.steps import Rig
from tests.support import needs_native

pytestmark = needs_native


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def taped_step(name, **overrides):
    model, _ = pair(name, overrides, backend="native")
    step = Rig(families.read(model), "native", size=2, capacity=16).bound(decode, sampled=True)
    with Spy() as spy:
        return Taped(step), spy.ops


@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_is_only_our_ops_and_views(name):
    """Anything else would run once, while recording, and never again."""
    _, ops = taped_step(name)
    assert any(op.namespace == "fastdecode" for op in ops)
    assert {op for op in ops if op.namespace != "fastdecode" and not op.is_view} == set()


def test_a_step_is_one_c_call_and_reuses_its_buffers(monkeypatch):
    (shallow, _), (deep, _) = taped_step("llama", num_hidden_layers=3), taped_step("llama", num_hidden_layers=9)
    assert deep.tape.nbytes == shallow.tape.nbytes
    calls = []
    monkeypatch.setattr("fastdecode.native.tape._run", calls.append)
    deep()
    assert len(calls) == 1


def test_a_tape_follows_weights_that_move_unnoticed_between_two_tokens():
    """As when another thread calls `share_memory`, which frees their old memory."""
    model, _ = pair("llama", backend="native")
    runner = runtime_of(model).runner(model)
    row = Row(0, prompts(5)["input_ids"][0].tolist(), budget=9)
    scheduler = Scheduler(runner, runner.pool.take(1, 16), [row])
    while len(row.tokens) < 8:
        scheduler.step()
    model.share_memory().lm_head.weight.data.zero_()
    while scheduler.rows:
        scheduler.step()
    assert row.tokens[8:] == [0] * 6


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("name", ["nemotron_h", "falcon_7b"])
def test_any_number_of_threads(name, threads, monkeypatch):
    monkeypatch.setattr(library, "threads", lambda: threads)
    model, stock = pair(name, backend="native")
    batch = prompts(70, 3)
    assert_matches_oracle(generate(model, batch, 20, output_logits=True), stock, batch["attention_mask"])


def test_threads_follow_torch_up_to_the_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)), raising=False)
    for wanted, used in [(1, 1), (5, 5), (64, 6)]:
        monkeypatch.setattr(torch, "get_num_threads", lambda wanted=wanted: wanted)
        assert library.threads() == used


def test_an_override_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv(library.OVERRIDE, "sparc")
    with pytest.raises(RuntimeError, match=r"FASTDECODE_CPU must be one of .*portable"):
        fastdecode.ops.gated_rms_norm(torch.ones(4), torch.ones(4))
