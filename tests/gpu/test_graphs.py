"""What only a GPU shows of the captured step. The kernels' own GPU tests are in tests/ops."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastdecode
from tests.models import (
    EVERY_FAMILY,
    STATE_KINDS,
    assert_matches_oracle,
    build,
    generate,
    pair,
    prompts,
    with_foreign_head,
)

pytestmark = pytest.mark.gpu


def on_gpu(name, device="cuda", **options):
    model, stock = pair(name, **options)
    return model.to(device), stock


def check(model, stock, batch, **settings):
    for output_logits in (True, False):
        output = generate(model, batch, 12, output_logits=output_logits, **settings)
        assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_family_in_one_graph(name):
    model, stock = on_gpu(name)
    check(model, stock, prompts(37, 1, 14))
    check(model, stock, prompts(3, 9, 1))
    report = fastdecode.explain(model)
    assert report.backend == "triton" and report.compilations == 1 and "CUDA graph, by torch.compile" in report


def test_a_foreign_module_is_traced_into_the_graph():
    model, stock = on_gpu("nemotron_h")
    check(with_foreign_head(model), stock, prompts(9, 2))
    assert "CUDA graph, by torch.compile, traced" in fastdecode.explain(model)


def test_others_can_still_use_reduce_overhead():
    check(*on_gpu("llama"), prompts(4))
    double, x = torch.compile(lambda x: 2 * x, mode="reduce-overhead"), torch.ones(4, device="cuda")
    assert [double(x).sum().item() for _ in range(3)] == [8, 8, 8]


def test_callers_on_their_own_streams():
    model, stock = on_gpu("nemotron_h")

    def call(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            output = generate(model, prompts(9, seed=seed), 60)
            torch.cuda.current_stream().synchronize()
            return output

    with ThreadPoolExecutor(4) as pool:
        for output in pool.map(call, range(8)):
            assert_matches_oracle(output, stock, prompts(9)["attention_mask"])


def test_any_thread_may_call_and_results_outlive_later_calls():
    model, stock = on_gpu("nemotron_h")
    batches = [prompts(9, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda batch: generate(model, batch, output_logits=True), batches))
    for output, batch in zip(outputs, batches, strict=True):
        assert_matches_oracle(output, stock, batch["attention_mask"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_device():
    check(*on_gpu("nemotron_h", "cuda:1"), prompts(9, 2))
    assert torch.cuda.current_device() == 0


def test_a_finished_row_changes_no_state_while_the_host_runs_ahead():
    (model, stock), batch = on_gpu("nemotron_h"), prompts(9, 4)
    stop = int(generate(model, batch).sequences[0, 11])
    ours, theirs = (generate(each, batch, eos_token_id=stop) for each in (model, fastdecode.patch(stock)))
    assert ours.sequences.cpu().equal(theirs.sequences)
    caches = [list(output.values())[-1] for output in (ours, theirs)]
    assert caches[0].lengths == caches[1].lengths
    torch.testing.assert_close(caches[0].layers[0].ssm.cpu(), caches[1].layers[0].ssm, rtol=1e-3, atol=1e-4)


def test_sampling_repeats_under_a_seed():
    model, _ = on_gpu("llama")
    settings = {"do_sample": True, "top_k": 20, "top_p": 0.9, "min_p": 0.01}
    texts = [(torch.manual_seed(seed), generate(model, prompts(5), 20, **settings))[1].sequences for seed in (1, 1, 2)]
    assert texts[0].equal(texts[1]) and not texts[0].equal(texts[2])


def test_a_plain_graph_stands_in_when_compiling_fails(monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    model, stock = on_gpu("nemotron_h", strict=False)
    with pytest.warns(UserWarning, match="falling back to torch.cuda.graph"):
        check(model, stock, prompts(9, 2))
    assert "greedy: CUDA graph, by torch.cuda.graph" in fastdecode.explain(model)


@pytest.mark.parametrize("name", STATE_KINDS)
def test_drafts_and_prefixes(name):
    model, stock = on_gpu(name, prefix_cache_bytes=1 << 24)
    check(model, stock, prompts(19, 12), assistant_model=build(name).cuda())
    report = fastdecode.explain(model)
    assert report.acceptance == 1 and report.reused_tokens == 31


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_quantised(dtype):
    model, stock = on_gpu("nemotron_h_experts")
    stock.load_state_dict(fastdecode.quantize(model, dtype).state_dict())
    check(model, stock, prompts(37, 2))
