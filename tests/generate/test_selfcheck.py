"""The checks that a GPU's first call makes of the kernels and of the captured step, here in the interpreter."""

import contextlib
import functools
import math
import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import ContinuousBatchingConfig

import fastdecode
from fastdecode.engine.graphs import kernelcheck
from fastdecode.engine.graphs.shape import Shape
from fastdecode.measure.compare import Case, time_per_op
from fastdecode.ops.registry import observing, triton_kernels
from fastdecode.ops.route import route
from tests.models import assert_matches_oracle, generate, pair, prompts
from tests.ops.references import reference_route
from tests.support import TRITON

pytestmark = [*TRITON.marks, pytest.mark.usefixtures("traced")]
SMALL = {"hybrid_override_pattern": "M"}


def checked_pair(name="nemotron_h", overrides=SMALL, **options):
    return pair(name, overrides, backend="triton", compile=True, **options)


def plant(monkeypatch, op, is_faulty):
    """Make the last result of a kernel NaN for some arguments. Returns a list that counts the faulty calls."""
    right, calls = getattr(triton_kernels(op), op), []

    def wrong(call, *others):
        result = right(call, *others)
        if is_faulty(call.x):
            calls.append(call.x.shape)
            result.view(-1)[-1] = torch.nan
        return result

    monkeypatch.setattr(triton_kernels(op), op, wrong)
    return calls


@pytest.mark.parametrize(
    ("op", "batch", "shape"),
    [("conv", 1, (1, 3)), ("linear", 1, (1, 1)), ("ssm", 1, (1, 1)), ("conv", 3, (4, 1))],
    ids=["the prompt", "one row", "the step", "a bucket"],
)
def test_a_kernel_that_is_wrong_at_the_size_that_runs_is_never_used(op, batch, shape, monkeypatch):
    calls = plant(monkeypatch, op, lambda x, *_: x.shape[:2] == shape)
    (model, stock), batch = checked_pair(strict=False), prompts(*[3] * batch)
    with pytest.warns(UserWarning, match=f"Triton kernels failed their check .*{op} on"):
        output = generate(model, batch, 3, output_logits=True)
    assert_matches_oracle(output, stock, batch["attention_mask"])
    assert len(calls) == 1 and fastdecode.explain(model).backend == "reference"


def test_a_strict_model_refuses_a_wrong_kernel_every_time(monkeypatch):
    plant(monkeypatch, "conv", lambda *_: True)
    model, _ = checked_pair()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="failed their check"):
            generate(model, prompts(3), 1)


def test_a_kernel_that_leaves_a_wrong_state_is_caught(monkeypatch):
    right = triton_kernels("conv").conv
    monkeypatch.setattr(triton_kernels("conv"), "conv", lambda call: right(replace(call, state=call.state.clone())))
    with pytest.raises(RuntimeError, match="conv on"):
        generate(checked_pair()[0], prompts(3), 1)


@pytest.mark.parametrize("lost", ["keys", "values"])
def test_a_kernel_that_ignores_the_cache_is_caught_beside_huge_new_keys(lost, monkeypatch):
    right = triton_kernels("attention").attention

    def forgetful(call):
        right(call)
        return right(replace(call, **{lost: torch.zeros_like(getattr(call, lost))}))

    monkeypatch.setattr(triton_kernels("attention"), "attention", forgetful)
    model, _ = checked_pair(overrides={"hybrid_override_pattern": "*"})
    model.model.layers[0].norm.weight.data *= 300
    with pytest.raises(RuntimeError, match="attention on"):
        generate(model.bfloat16(), prompts(3), 1)


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_next"])
def test_the_kernels_for_packed_rows_are_checked_too(name, monkeypatch):
    decoder = fastdecode.families.read(checked_pair(name)[0])
    shape = Shape(2, 3, packed=True)
    kernelcheck.check_kernels(decoder, decoder.on("triton"), shape, mock.MagicMock())
    conv = triton_kernels("conv").conv
    monkeypatch.setattr(triton_kernels("conv"), "conv", lambda call: conv(call) * (1 if call.starts is None else 2))
    with pytest.raises(kernelcheck.Mismatch, match=r"conv on \(1, 5,"):
        kernelcheck.check_kernels(decoder, decoder.on("triton"), shape, mock.MagicMock())


def test_rounding_in_a_deep_expert_model_fails_no_kernel():
    """Through so many routers, rounding to bf16 alone changes the logits beyond recognition."""
    model, _ = checked_pair("nemotron_h_experts", {"hybrid_override_pattern": "ME" * 26, "routed_scaling_factor": 8.0})
    decoder = fastdecode.families.read(model.bfloat16())
    ops = mock.Mock(wraps=triton_kernels("route").route)
    with mock.patch.object(triton_kernels("route"), "route", ops):
        kernelcheck.check_kernels(decoder, decoder.on("triton"), Shape(2, 3), mock.MagicMock())
    assert ops.call_count == 1
    ids = prompts(9)["input_ids"]
    half, exact = model(ids, use_cache=False).logits.float(), model.float()(ids, use_cache=False).logits
    assert (half - exact).norm() > 0.2 * exact.norm()


ULP = 2**-24  # of a rank between 0.5 and 1


def check_router(monkeypatch, ranks, ranks_in_the_kernel, kept_groups=3, spoil=lambda ids, shares: (ids, shares)):
    """Check a kernel that sees other ranks than the reference, for two choices among three groups of two experts."""
    logits = torch.tensor([[[-2.0, -1.0, 0.0, 1.0, 2.0, 3.0]]])
    own, seen = (torch.tensor(each) - logits.sigmoid().flatten() for each in (ranks, ranks_in_the_kernel))
    settings = dict(logits=logits, choices=2, softmax=False, groups=3, kept_groups=kept_groups, normalise=True, scale=1)
    monkeypatch.setattr(triton_kernels("route"), "route", lambda _: spoil(*reference_route(bias=seen, **settings)))
    with observing(kernelcheck._beside_reference(0.01)):
        ids, _ = route(bias=own, **settings, backend="triton")
    return ids.flatten().tolist(), reference_route(bias=own, **settings)[0].flatten().tolist()


@pytest.mark.parametrize("gap", [ULP, 1e-4], ids=["near tie", "wrong expert"])
@pytest.mark.parametrize(
    ("ranks", "raised", "kept_groups", "chosen", "expected"),
    [
        ([0.1, 0.2, 0.75, 0.3, 0.75, 0.4], 4, 3, [4, 2], [2, 4]),
        ([0.1, 0.9, 0.75, 0.3, 0.75, 0.4], 4, 3, [1, 4], [1, 2]),
        ([0.1, 0.2, 0.75, 0.0, 0.5, 0.25], 4, 1, [4, 5], [2, 3]),
        ([0.9, 0.5, 0.75, 0.0, 0.375, 0.375], 4, 2, [0, 1], [0, 2]),
    ],
    ids=["order", "last choice", "group", "group without a choice"],
)
def test_a_router_may_decide_only_near_ties_its_own_way(ranks, raised, kept_groups, chosen, expected, gap, monkeypatch):
    lower, higher = ([rank + by * (expert == raised) for expert, rank in enumerate(ranks)] for by in (-gap, gap))
    with contextlib.nullcontext() if gap == ULP else pytest.raises(kernelcheck.Mismatch, match="route on"):
        assert check_router(monkeypatch, lower, higher, kept_groups) == (chosen, expected)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda ids, shares: (ids.flip(2), shares),
        lambda ids, shares: (ids[..., [0, 0]], shares[..., [0, 0]]),
        lambda ids, shares: (ids + 6, shares),
    ],
    ids=["each other's shares", "one expert twice", "no such expert"],
)
def test_a_tie_excuses_no_other_fault_of_a_router(spoil, monkeypatch):
    ranks = [0.1, 0.2, 0.75, 0.3, 0.75, 0.4]
    with pytest.raises(kernelcheck.Mismatch, match="route on"):
        check_router(monkeypatch, ranks, ranks, spoil=spoil)


def test_the_check_calls_no_module_of_the_users_and_draws_none_of_their_random_numbers():
    model, _ = checked_pair()
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("the hook was called"))
    decoder, before = fastdecode.families.read(model), torch.get_rng_state()
    kernelcheck.check_kernels(decoder, decoder.on("triton"), Shape(1, 1), mock.MagicMock())
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("faulty", [None, "pick", "add"])
def test_the_check_covers_added_vectors_and_the_cuts_in_scores(faulty, monkeypatch):
    right = triton_kernels("pick").pick

    def uncut(call):
        right(call)
        call.scores.nan_to_num_(neginf=0.0)

    if faulty == "pick":
        monkeypatch.setattr(triton_kernels("pick"), "pick", uncut)
    if faulty == "add":
        monkeypatch.setattr(triton_kernels("pointwise"), "add_into", lambda out, x, y: out.copy_(x))
    decoder, shape = fastdecode.families.read(checked_pair()[0]), Shape(2, scores=True)
    with pytest.raises(kernelcheck.Mismatch, match=f"{faulty} on") if faulty else contextlib.nullcontext():
        kernelcheck.check_kernels(decoder, decoder.on("triton"), shape, mock.MagicMock())


def test_short_of_memory_a_large_batch_is_checked_with_fewer_rows(monkeypatch):
    batches = []

    def check(sample, now, shape, report):
        batches.append(shape.batch)
        if shape.batch > 20:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(kernelcheck, "_check", check)
    decoder = fastdecode.families.read(checked_pair()[0])
    kernelcheck.check_kernels(decoder, decoder.on("triton"), Shape(96, 1), None)
    assert batches == [96, 48, 24, 17]


def test_checking_a_capture_copies_the_state_of_one_row():
    class Copies(TorchDispatchMode):
        rows = frozenset()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op in (torch.ops.aten.clone.default, torch.ops.aten.index.Tensor) and result.shape[-3:] == (6, 7, 12):
                self.rows |= {result.numel() // (6 * 7 * 12)}
            return result

    model, _ = pair("nemotron_h", compile=True)
    with Copies() as copies:
        generate(model, prompts(*range(1, 17)), 2)
    assert copies.rows == {1}


def test_only_warmup_tunes_and_what_it_chose_is_checked(monkeypatch):
    blocks, checks = [], mock.Mock()

    @contextlib.contextmanager
    def enabled():
        blocks.append(checks.call_count)
        yield mock.Mock(tuned=1)

    monkeypatch.setattr(triton_kernels("tuning"), "enabled", enabled)
    monkeypatch.setattr("fastdecode.engine.graphs.capturer.check_kernels", checks)
    model, _ = checked_pair(overrides={"hybrid_override_pattern": "-"})
    generate(model, prompts(3), 2)
    assert not blocks
    fastdecode.warmup(model)
    assert len(blocks) == 1 and checks.call_count > blocks[0]
    assert fastdecode.explain(model).captures == 3  # greedy again, and sampled
    made = checks.call_count
    for length in (5, 13, 40):
        generate(model, prompts(length), 1)
    assert checks.call_count == made


def test_a_manager_tunes_every_bucket_before_it_captures_any(monkeypatch, tmp_path):
    tuning, cache, tuned = triton_kernels("tuning"), triton_kernels("tuning_cache"), []

    def timer(call):
        tuned.append(fastdecode.explain(model).captures)
        return 1.0

    monkeypatch.setenv("FASTDECODE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "choices", functools.cache(cache.choices.__wrapped__))
    monkeypatch.setattr(tuning, "enabled", functools.partial(tuning.enabled, timer, budget=math.inf))
    model, _ = checked_pair(overrides={"hybrid_override_pattern": "-"})
    sizes = ContinuousBatchingConfig(max_requests_per_batch=2, num_blocks=2)
    with model.continuous_batching_context_manager(continuous_batching_config=sizes) as manager:
        assert {int(key.split(",")[1]) for key in cache.choices(model.device).names} == {1, 2}
        assert set(tuned) == {0} and fastdecode.explain(model).captures == 4
        for name in manager.add_requests([[3, 4], [5]], max_new_tokens=3, do_sample=True):
            assert manager.get_result(name).error is None
        assert fastdecode.explain(model).captures == 4


def test_explain_says_how_kernels_are_launched(monkeypatch):
    model, _ = checked_pair()
    report = fastdecode.explain(model)
    assert "plain, because the kernels run in Triton's interpreter" in report and not report.dependent_launch
    monkeypatch.setattr(triton_kernels("launch"), "why_plain", lambda: None)
    report = pickle.loads(pickle.dumps(fastdecode.explain(model)))
    assert "launches          dependent\n" in report and report.dependent_launch


def test_each_kernels_time_is_taken_from_plain_launches(monkeypatch):
    launch, ssm, plain = triton_kernels("launch"), triton_kernels("ssm"), []

    def noted(kernel, grid):
        if torch.autograd.profiler._is_profiler_enabled:
            plain.append(launch._plain.get())
        return launch.launch(kernel, grid)

    monkeypatch.setattr(ssm, "launch", noted)
    assert time_per_op(checked_pair()[0], Case(1, 3, 2), "triton", steps=2)
    assert plain == [True, True]


def test_bfloat16_is_kept_out_of_an_interpreter_that_is_not_repaired(monkeypatch):
    monkeypatch.setattr(triton_kernels("common"), "INTERPRETER_HAS_BF16", False)
    with pytest.raises(RuntimeError, match="computes bfloat16 wrongly"):
        generate(checked_pair()[0].bfloat16(), prompts(3), 1)
