import pytest
import torch
import torch.nn.functional as F

from fastdecode import ops
from fastdecode.ops.linear import ACTIVATIONS, linear
from fastdecode.quantization.plain import plain
from tests.ops.backends import BFLOAT16, FLOAT16, FLOAT32, assert_near, each_dtype, exact
from tests.ops.references import reference_linear

FORMS = {
    "plain": dict(width=77, sizes=[19]),
    "qkv": dict(width=300, sizes=[21, 1, 7], groups=1),
    "biased": dict(width=45, sizes=[9, 17, 3], bias=True, activation="relu2", residual=True),
    "gated": dict(width=1100, sizes=[13, 13], groups=1, bias=True, activation="silu", gated=True, residual=True),
    "grouped": dict(width=3 * 280, sizes=[11], groups=3, residual=True),
    "grouped-gated": dict(width=2 * 24, sizes=[5, 5], groups=2, activation="gelu_tanh", gated=True),
    "layer-norm": dict(width=71, sizes=[18], groups=1, center=True, bias=True, activation="gelu"),
    "grouped-layer-norm": dict(width=2 * 35, sizes=[6], groups=2, center=True),
}


def make(
    backend,
    rows,
    dtype,
    width,
    sizes,
    groups=0,
    center=False,
    bias=False,
    activation="none",
    gated=False,
    residual=False,
):
    kind = backend.activations(dtype)
    x = backend.random(*rows, width, dtype=kind)
    if groups:  # each group has its own scale and mean, so that one group's moments can't serve for another
        x = (x + 0.5) * torch.arange(1, groups + 1).repeat_interleave(width // groups).to(x)
    return dict(
        x=x,
        weights=[plain(backend.random(size, width, dtype=dtype, scale=width**-0.5)) for size in sizes],
        biases=[backend.random(size, dtype=dtype) for size in sizes if bias],
        norm_weight=backend.random(width, dtype=dtype) if groups else None,
        norm_bias=backend.random(width, dtype=dtype) if center else None,
        eps=1e-2,
        groups=groups or 1,
        center=center,
        activation=activation,
        gated=gated,
        residual=backend.random(*rows, sizes[0] if gated else sum(sizes), dtype=kind) if residual else None,
        dtype=kind,
    )


def check(backend, arguments, precision):
    result = linear(**arguments, backend=backend.name)
    assert result.dtype == arguments["dtype"] and result.is_contiguous()
    assert_near(result, reference_linear(**exact(arguments) | {"dtype": torch.float64}), precision)
    return result


@each_dtype
@pytest.mark.parametrize("rows", [(1, 1), (3, 1), (1, 17)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_matches_float64(backend, form, rows, dtype):
    check(backend, make(backend, rows, dtype, **FORMS[form]), dtype)


@pytest.mark.parametrize("rows", [(1, 1), (2, 8), (3, 11)], ids=str)
def test_many_outputs(backend, rows):
    sizes = [1030, 70] if rows[0] > 1 else [130, 70]
    check(backend, make(backend, rows, FLOAT32, 33, sizes, bias=True), FLOAT32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_a_wide_range(backend, activation):
    x = torch.tensor([[[-200, -12, -3, -0.5, 0, 1e-3, 0.7, 2, 9, 200.0]]], device=backend.device)
    identity = torch.eye(10, device=backend.device)
    result = linear(x=x, weights=[plain(identity)], dtype=FLOAT32, activation=activation, backend=backend.name)
    torch.testing.assert_close(exact(result), ACTIVATIONS[activation](exact(x)), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("rows", [(1, 1), (4, 1), (20, 1)], ids=str)
def test_fp32_logits_are_not_rounded_to_the_weights_dtype(backend, rows):
    arguments = make(backend, rows, BFLOAT16, 96, [23])
    arguments["x"] = arguments["x"].bfloat16().to(arguments["x"].dtype)
    check(backend, arguments | {"dtype": FLOAT32}, FLOAT32)


@pytest.mark.parametrize("rows", [(1, 1), (4, 1), (20, 1)], ids=str)
@pytest.mark.parametrize(("activations", "weights"), [(FLOAT32, BFLOAT16), (BFLOAT16, FLOAT32)], ids=str)
def test_mixed_dtypes(backend, rows, activations, weights):
    arguments = make(backend, rows, weights, **FORMS["grouped"])
    arguments["x"] = arguments["x"].to(backend.activations(activations))
    check(backend, arguments | {"dtype": arguments["x"].dtype}, BFLOAT16)


@pytest.mark.parametrize("rows", [(1, 1), (2, 1), (17, 1)], ids=str)
def test_fp16_inputs_near_their_limit_are_normalised_without_overflow(backend, rows):
    arguments = make(backend, rows, FLOAT16, 64, [8], groups=1)
    arguments["x"] = arguments["x"].sign() * 60000
    check(backend, arguments, FLOAT16)


@pytest.mark.parametrize(("form", "dtype"), [("gated", BFLOAT16), ("grouped-layer-norm", FLOAT32)], ids=str)
def test_a_few_rows_can_be_normalised_first(backend, form, dtype, monkeypatch):
    if backend.name != "triton":
        pytest.skip("only Triton's tuner has this choice")

    def choose(key, candidates, *_):
        return next(tiling for tiling in candidates if tiling.norm_first)

    monkeypatch.setattr("fastdecode.kernels.tuning.choose", choose)
    check(backend, make(backend, (3, 1), dtype, **FORMS[form]), dtype)


def test_reference_matches_torch():
    shapes = [(2, 3, 10), (7, 10), (7, 10), 7, 7, 10, 10, (2, 3, 7)]
    x, gate, up, gate_bias, up_bias, scale, shift, residual = (torch.randn(s, dtype=torch.float64) for s in shapes)
    normed = F.layer_norm(x, [10], scale, shift, 0.1)
    first, second = F.linear(normed, gate, gate_bias), F.linear(normed, up, up_bias)
    layer = dict(x=x, weights=[plain(gate), plain(up)], biases=[gate_bias, up_bias], dtype=x.dtype)
    layer |= dict(norm_weight=scale, norm_bias=shift, eps=0.1, center=True)
    gated = reference_linear(**layer, activation="silu", gated=True, residual=residual)
    torch.testing.assert_close(gated, F.silu(first) * second + residual)
    squared = torch.cat([first, second], -1).clamp(min=0) ** 2
    torch.testing.assert_close(reference_linear(**layer, activation="relu2"), squared)


def test_fused_linear(backend):
    x, gate, up, scale, residual = (backend.random(*shape) for shape in [(20,), (9, 20), (9, 20), (20,), (9,)])
    options = dict(norm_weight=scale, activation="silu", gated=True, residual=residual, backend=backend.name)
    normed = F.rms_norm(exact(x), [20], exact(scale), 1e-5)
    expected = F.silu(exact(gate) @ normed) * (exact(up) @ normed) + exact(residual)
    assert_near(ops.fused_linear(x, [gate, up], **options), expected, FLOAT32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weights": torch.ones(4, 7)}, ValueError, r"shape \(out, 8\), got \(4, 7\)"),
        ({"weights": [torch.ones(4, 8)] * 5}, ValueError, "1 to 4 weights, got 5"),
        ({"weights": [torch.ones(4, 8), torch.ones(4, 8).half()]}, TypeError, "torch.float32, got torch.float16"),
        ({"biases": torch.ones(5)}, ValueError, r"shape \(4\), got \(5,\)"),
        ({"gated": True, "weights": torch.ones(5, 8)}, ValueError, "needs 2 weights, .* got 1"),
        ({"activation": "tanh"}, ValueError, "one of .*got 'tanh'"),
        ({"residual": torch.ones(2, 5)}, ValueError, r"fused_linear: residual .* \(2, 4\), got \(2, 5\)"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.fused_linear(**{"x": torch.ones(2, 8), "weights": torch.ones(4, 8), **change})
