"""The step under torch.compile, on a CPU."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

import fastdecode
from fastdecode.engine import runner
from fastdecode.engine import steps as step_functions
from fastdecode.engine.batch import Batch
from fastdecode.engine.graphs import compiled
from fastdecode.ops import pointwise
from tests.models import assert_matches_oracle, cache_of, generate, next_turn, pair, prompts, with_foreign_head
from tests.support import TRITON, needs_native

route = importlib.import_module("fastdecode.ops.route")


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("name", ["nemotron_h", "mistral", "falcon_alibi"])
def test_one_graph_serves_every_length_and_budget(name):
    model, stock = pair(name, compile=True)
    before = graphs()
    for lengths, steps, output_logits in [((9, 2), 12, True), ((30, 17), 5, False), ((1, 1), 40, True)]:
        batch = prompts(*lengths)
        assert_matches_oracle(
            generate(model, batch, steps, output_logits=output_logits), stock, batch["attention_mask"]
        )
    assert graphs() == before + 1
    assert "torch.compile" in fastdecode.explain(model)


def test_sampling_in_the_graph_equals_the_eager_step():
    texts = []
    for compile in (False, True):
        model, _ = pair("llama", {"num_hidden_layers": 1}, compile=compile)
        for settings in ({"top_k": 7, "temperature": 0.7}, {"top_k": 0, "top_p": 0.8, "min_p": 0.05}):
            torch.manual_seed(3)
            texts.append(model.generate(**prompts(5, 3), max_new_tokens=20, do_sample=True, **settings).tolist())
    assert texts[:2] == texts[2:]
    assert fastdecode.explain(model).compilations == 1


def test_unpatch_frees_the_compiled_code():
    def programs():
        gc.collect()
        return sum(type(each).__name__ == "CompiledFxGraph" for each in gc.get_objects())

    before, (model, _) = programs(), pair("llama", {"num_hidden_layers": 1}, compile=True)
    generate(model, prompts(4), 2)
    assert programs() == before + 1
    fastdecode.unpatch(model)
    assert programs() == before


def ops_in(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("layers", [1, 6])
def test_torch_sees_one_op_whatever_the_depth(layers, traced):
    generate(pair("llama", {"num_hidden_layers": layers}, compile=True)[0], prompts(4), 3)
    assert list(map(ops_in, traced)) == [["fastdecode.run_step.default"]]


def test_a_foreign_module_is_traced_with_weights_as_inputs(traced):
    model, stock = pair("llama", compile=True)
    generate(with_foreign_head(model), prompts(4), 3)
    assert "fastdecode.attention.default" in ops_in(traced[0]) and "torch.compile, traced" in fastdecode.explain(model)
    assert not [node for node in traced[0].graph.nodes if node.op == "get_attr"]
    _, stock = pair("llama", {"seed": 1})
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_matches_oracle(generate(model, prompts(4), output_logits=True), stock, prompts(4)["attention_mask"])
    assert len(traced) == 1


def test_a_traced_step_with_drafts_and_experts_through_inductor():
    model, stock = pair("nemotron_h_experts", {"hybrid_override_pattern": "ME"}, compile=True)
    output = generate(with_foreign_head(model), prompts(5), 5, assistant_model=model)
    assert_matches_oracle(output, stock, prompts(5)["attention_mask"])
    assert "tokens: torch.compile, traced" in fastdecode.explain(model)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("foreign", [False, True], ids=["opaque", "traced"])
def test_explain_says_cuda_graph_once_a_replay_has_run_no_python(backend, foreign):
    from tests.rehearsal.graphs import stand_in_graphs

    model, stock = pair("nemotron_h", {"hybrid_override_pattern": "M*"}, backend=backend, compile=True)
    with stand_in_graphs():
        generate(with_foreign_head(model) if foreign else model, prompts(4), 1)
        assert "CUDA graph" not in fastdecode.explain(model)
        assert_matches_oracle(generate(model, prompts(4), 4), stock, prompts(4)["attention_mask"])
        assert "greedy: CUDA graph, by torch.compile" in fastdecode.explain(model)
        with torch.compiler.set_stance("force_eager"):
            generate(model, prompts(4), 2)
        assert "greedy: eager" in fastdecode.explain(model)


def test_compiled_code_without_a_graph_is_no_pass_on_a_gpu(traced, monkeypatch):
    model, _ = pair("llama", compile=True)
    generate(model, prompts(4), 2)
    assert "CUDA graph" not in fastdecode.explain(model)
    monkeypatch.setattr("fastdecode.engine.graphs.selfcheck.expects_graph", lambda device: True)
    with pytest.raises(RuntimeError, match="third call still ran the ops' Python"):
        generate(model, prompts(4, 4), 2)
    assert "CUDA graph" not in fastdecode.explain(model)


def test_a_step_that_torch_leaves_uncompiled_is_noticed():
    model, _ = pair("llama", compile=True)
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="without compiling it"):
        generate(model, prompts(4), 2)


@pytest.mark.parametrize("ahead", [False, True])
def test_the_first_token_does_not_wait_for_capture(ahead, traced, monkeypatch):
    monkeypatch.setattr("fastdecode.engine.runner.QUEUES_STEPS", ["cpu"] * ahead)
    captured = []
    streamer = mock.Mock(put=lambda tokens: captured.append(len(traced)))
    generate(pair("llama", compile=True)[0], prompts(4), 3, streamer=streamer)
    assert captured == [0, 0, 1, 1]  # the prompt, and three tokens


@pytest.mark.parametrize("name", ["nemotron_h_experts", "mistral"])
def test_batch_sizes_share_a_bucket(name, traced):
    model, stock = pair(name, compile=True)
    for rows in (8, 5, 7):
        batch = prompts(*range(2, 2 + rows))
        assert_matches_oracle(generate(model, batch, 9), stock, batch["attention_mask"])
    assert len(traced) == 1 and [step.batch for step in fastdecode.explain(model).steps] == [8]
    first = generate(model, batch, 4, assistant_model=stock, past_key_values=fastdecode.Cache())
    assert len(cache_of(first).layers[0].states.popitem()[1]) == 7
    batch = next_turn(first.sequences, batch["attention_mask"], *[3] * 7)
    assert_matches_oracle(generate(model, batch, past_key_values=cache_of(first)), stock, batch["attention_mask"])


def test_a_thread_can_generate_after_the_main_thread_has_returned():
    program = """
import threading
from tests.models import generate, pair, prompts
model, _ = pair("llama", {"num_hidden_layers": 1}, compile=True)

def work():
    threading.main_thread().join()
    print(generate(model, prompts(4), 3).sequences.shape[1])

threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", program], env=os.environ, capture_output=True, text=True)
    assert done.stdout.split() == ["7"], done.stderr


def test_the_opaque_op_is_compiled_without_worker_processes(monkeypatch):
    threads = []

    def backend(graph, _):
        threads.append(torch._inductor.config.compile_threads)
        return graph

    monkeypatch.setattr(torch, "compile", lambda code, real=torch.compile, **_: real(code, backend=backend))
    with torch._inductor.config.patch(compile_threads=8):
        generate(pair("llama", compile=True)[0], prompts(4), 2)
        assert threads == [1] and torch._inductor.config.compile_threads == 8


def test_cached_memory_is_released_just_before_a_graph_warms_up(traced, monkeypatch):
    events = []

    def decode(*arguments, real=step_functions.decode):
        events.append("compiled" if compiled._running else "eager")
        real(*arguments)

    monkeypatch.setattr(step_functions, "decode", decode)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("released"))
    generate(pair("llama", compile=True)[0], prompts(4), 2)
    assert events[events.index("compiled") - 1] == "released"


def test_the_callers_thread_and_modes_cause_no_recompilation(traced):
    model, _ = pair("mistral", compile=True)
    results = []

    def call():
        results.append(model.generate(**prompts(5), max_new_tokens=6).tolist())

    with torch.inference_mode():
        call()
    with torch.autocast("cpu"):
        call()
    with torch.device("cpu"):
        call()
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert results == results[:1] * 4
    assert len(traced) == 1


@pytest.mark.parametrize("foreign", [False, True], ids=["opaque", "traced"])
def test_many_shapes_never_reach_the_recompile_limit_and_change_no_setting(foreign, traced):
    settings = (torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy())
    model, _ = pair("llama", {"num_hidden_layers": 1}, compile=True)
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96]
    assert len(sizes) > torch._dynamo.config.recompile_limit
    for size in sizes:
        generate(with_foreign_head(model) if foreign else model, prompts(*[2] * size), 2)
    assert len(traced) == len(sizes)
    assert settings == (torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy())


def broken_compiler(*args, **kwargs):
    raise RuntimeError("no compiler today")


def stale_from_the_third_call(self, run=compiled.Opaque.run_here):
    self.calls = getattr(self, "calls", 0) + 1
    return self.calls >= 3 or run(self)


@pytest.mark.parametrize(
    ("target", "fault", "cause"),
    [
        ((torch, "compile"), broken_compiler, "no compiler today"),
        ((compiled.Opaque, "run_here"), stale_from_the_third_call, "differ"),
    ],
)
def test_a_failed_or_wrong_capture_warns_once_and_stays_right(target, fault, cause, traced, monkeypatch):
    monkeypatch.setattr(*target, fault)
    model, stock = pair("nemotron_h", compile=True, strict=False)
    with pytest.warns(UserWarning, match=cause) as caught:
        for batch in (prompts(7), prompts(3, 5)):
            assert_matches_oracle(generate(model, batch, output_logits=True), stock, batch["attention_mask"])
    assert len([each for each in caught if "fastdecode" in str(each.message)]) == 1
    assert cause in fastdecode.explain(model)
    (kept,) = fastdecode.explain(model).tracebacks.values()
    assert kept.startswith("Traceback") and cause in kept
    with pytest.raises(RuntimeError, match=cause) as raised:
        generate(fastdecode.patch(model, compile=True, strict=True), prompts(7))
    assert cause in str(raised.value.__cause__)


def test_a_verifying_step_that_is_wrong_past_its_first_token_is_caught(traced, monkeypatch):
    def spoilt(into, x, backend):
        pointwise.copy(into, x, backend)
        if compiled._running:
            into[:, 1:].neg_()

    monkeypatch.setattr("fastdecode.engine.steps.copy", spoilt)
    model, stock = pair("nemotron_h", compile=True, strict=False)
    with pytest.warns(UserWarning, match="verifying step's capture .* logits differ"):
        output = generate(model, prompts(7), assistant_model=model, output_logits=True)
    assert_matches_oracle(output, stock, prompts(7)["attention_mask"])
    kept = generate(model, prompts(3, 5))
    assert kept and "batch 2, capacity 256, greedy: torch.compile" in fastdecode.explain(model)


@needs_native
def test_an_opaque_step_must_be_exact(traced, monkeypatch):
    def last_bit(batch, *arguments, pick=Batch.pick):
        pick(batch, *arguments)
        if compiled._running:
            batch.logits.view(torch.int32).bitwise_xor_(1)

    monkeypatch.setattr(Batch, "pick", last_bit)
    with pytest.raises(RuntimeError, match="logits differ"):
        generate(pair("llama", compile=True)[0], prompts(4), 2)


@pytest.mark.parametrize("fault", [None, "logits"])
def test_a_traced_step_with_experts_is_held_to_the_eager_one_whichever_experts_it_chooses(fault, traced, monkeypatch):
    running = []

    def run_here(self, real=compiled.Traced.run_here):
        running.append(self)
        result = real(self)
        if fault:
            self._step.args[2].logits.mul_(1.1)
        return running.pop() and result

    def other_experts(call, real=route.reference):
        return real(replace(call, logits=-call.logits) if running else call)

    monkeypatch.setattr(compiled.Traced, "run_here", run_here)
    monkeypatch.setattr(route, "reference", other_experts)
    model, _ = pair("nemotron_h_experts", {"hybrid_override_pattern": "EME"}, backend="reference", compile=True)
    with pytest.raises(RuntimeError, match="logits differ") if fault else contextlib.nullcontext():
        generate(with_foreign_head(model), prompts(4), 2)


@pytest.mark.parametrize("name", ["nemotron_h_experts", "mistral", "llama_longrope"])
def test_after_warmup_a_short_prompt_is_read_by_a_captured_prefill(name, traced, monkeypatch):
    monkeypatch.setitem(runner.PREFILL_TOKENS, "cpu", (24, 60))
    model, stock = pair(name, compile=True)
    report = fastdecode.explain(fastdecode.warmup(model, [3], max_length=100))
    assert [(each.batch, each.width) for each in report.prefills] == [(3, 8), (3, 20)] and "up to 20 tokens" in report
    eager = mock.Mock(wraps=runner.placed)  # only an uncaptured prefill calls it from there
    monkeypatch.setattr(runner, "placed", eager)
    for lengths, calls in (((8, 1, 5), 0), ((9, 20, 17), 0), ((21, 21, 21), 1)):
        batch = prompts(*lengths)
        assert_matches_oracle(generate(model, batch, 3, output_logits=True), stock, batch["attention_mask"])
        assert eager.call_count == calls
    assert fastdecode.explain(model).captures == report.captures
