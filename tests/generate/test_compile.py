"""The step under torch.compile, on a CPU."""

import threading

import pytest
import torch
from torch._dynamo.utils import counters

import fastdecode
from fastdecode.engine import compiled, verify
from fastdecode.engine import step as step_module
from tests.models import assert_matches_oracle, generate, pair, prompts
from tests.support import TRITON


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.fixture
def traced(monkeypatch):
    """Dynamo with no Inductor behind it, which is quick. Yields the graphs that it captures."""
    captured, compile_for_real = [], torch.compile

    def compile_eagerly(function, *, mode, **options):
        assert mode == "reduce-overhead" and options["fullgraph"]
        return compile_for_real(function, backend=lambda graph, _: captured.append(graph) or graph, **options)

    monkeypatch.setattr(torch, "compile", compile_eagerly)
    return captured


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


@pytest.mark.parametrize("backend", [TRITON])
def test_triton_kernels_inside_the_graph(backend, traced, monkeypatch):
    monkeypatch.setattr("fastdecode.engine.selfcheck.PROMPT_TOKENS", 9)
    model, stock = pair("nemotron_h", backend=backend, compile=True)
    batch = prompts(4)
    assert_matches_oracle(generate(model, batch, 3, output_logits=True), stock, batch["attention_mask"])
    assert len(traced) == 1


def test_weights_are_inputs_and_never_constants(traced):
    model, stock = pair("llama", compile=True)
    generate(model, prompts(4), 3)
    assert not [node for node in traced[0].graph.nodes if node.op == "get_attr"]
    _, stock = pair("llama", {"seed": 1})
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_matches_oracle(generate(model, prompts(4), output_logits=True), stock, prompts(4)["attention_mask"])
    assert len(traced) == 1


def test_the_callers_thread_and_modes_cause_no_recompilation(traced):
    model, _ = pair("mistral", compile=True)
    results = []

    def call():
        results.append(model.generate(**prompts(5), max_new_tokens=6).tolist())

    with torch.inference_mode():
        call()
    with torch.autocast("cpu"):
        call()
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert results == results[:1] * 3
    assert len(traced) == 1


def test_many_shapes_never_reach_the_recompile_limit_and_change_no_setting(traced):
    settings = (torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy())
    model, _ = pair("llama", {"num_hidden_layers": 1}, compile=True)
    sizes = range(1, torch._dynamo.config.recompile_limit + 3)
    for size in sizes:
        generate(model, prompts(*[2] * size), 2)
    assert len(traced) == len(sizes)
    assert settings == (torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy())


def broken_compiler(*args, **kwargs):
    raise RuntimeError("no compiler today")


def forgets_to_advance(decoder, buffers, now, sampled):
    logits = step_module.step(decoder, buffers, now, sampled)
    buffers.lengths.sub_(1)
    return logits


@pytest.mark.parametrize(
    ("target", "fault", "cause"),
    [((torch, "compile"), broken_compiler, "no compiler today"), ((compiled, "step"), forgets_to_advance, "differ")],
)
def test_a_failed_or_wrong_capture_warns_once_and_stays_right(target, fault, cause, traced, monkeypatch):
    monkeypatch.setattr(*target, fault)
    model, stock = pair("nemotron_h", compile=True, strict=False)
    with pytest.warns(UserWarning, match=cause) as caught:
        for batch in (prompts(7), prompts(3, 5)):
            assert_matches_oracle(generate(model, batch, output_logits=True), stock, batch["attention_mask"])
    assert len([each for each in caught if "fastdecode" in str(each.message)]) == 1
    assert cause in fastdecode.explain(model)
    with pytest.raises(RuntimeError, match=cause):
        generate(fastdecode.patch(model, compile=True, strict=True), prompts(7))


def test_a_verifying_step_that_is_wrong_past_its_first_token_is_caught(traced, monkeypatch):
    right = verify.trial

    def spoilt(*arguments):
        logits, *pending = right(*arguments)
        return [torch.cat([logits[:, :1], -logits[:, 1:]], dim=1), *pending]

    monkeypatch.setattr(
        verify, "trial_into", lambda *a: [to.copy_(x) for to, x in zip(a[5], spoilt(*a[:5]), strict=True)]
    )
    monkeypatch.setattr(compiled.Program, "_renew", lambda self: setattr(self, "_compiled", self._function))
    model, stock = pair("nemotron_h", compile=True, strict=False)
    with pytest.warns(UserWarning, match="verifying step's logits differ"):
        output = generate(model, prompts(7), assistant_model=model, output_logits=True)
    assert_matches_oracle(output, stock, prompts(7)["attention_mask"])
    kept = generate(model, prompts(3, 5))
    assert kept and "batch 2, capacity 256, greedy: torch.compile" in fastdecode.explain(model)


@pytest.mark.parametrize("backend", [TRITON])
def test_a_wrong_kernel_is_caught_before_the_prompt(backend, traced, monkeypatch):
    monkeypatch.setattr("fastdecode.engine.selfcheck.PROMPT_TOKENS", 9)
    monkeypatch.setattr("fastdecode.kernels.conv.conv", lambda x, *rest: x.contiguous())
    model, stock = pair("nemotron_h", backend=backend, compile=True, strict=False)
    with pytest.warns(UserWarning, match="Triton kernels failed their check"):
        output = generate(model, prompts(7), output_logits=True)
    assert_matches_oracle(output, stock, prompts(7)["attention_mask"])
    assert fastdecode.explain(model).backend == "reference"
