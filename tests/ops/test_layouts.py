"""The layouts of downloaded checkpoints, through the linear op, the experts and the embedding."""

import pytest
import torch

from fastdecode.ops import experts
from fastdecode.ops.embed import embed
from fastdecode.ops.linear import linear
from tests.ops import test_experts
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near, exact
from tests.ops.references import reference_experts, reference_linear
from tests.ops.weights import DOWNLOADED, reordered, weight_of

FORMS = {  # sizes, and options
    "joined": ([9, 1, 5], {}),
    "halves": ([10], dict(gated=True, activation="silu")),
    "gated": ([3, 3], dict(gated=True, activation="silu", groups=2)),
}


def in_one_order(weights):
    order = reordered(weights[0])["order"]
    return [weight.format.weight(weight.shape, **weight.named_tensors() | {"order": order}) for weight in weights]


def check_linear(backend, name, width, form, rows, dtype=FLOAT32, ordered=False):
    sizes, options = FORMS[form]
    weights, kind = [weight_of(name, size, width, device=backend.device) for size in sizes], backend.activations(dtype)
    arguments = dict(
        x=backend.sliced(*rows, width, dtype=kind),
        weights=in_one_order(weights) if ordered else weights,
        norm_weight=None if form == "halves" else backend.random(width, dtype=dtype),
        biases=[backend.random(size, dtype=dtype) for size in sizes],
        residual=backend.random(*rows, sum(sizes) // (1 + options.get("gated", False)), dtype=kind),
        **options,
    )
    expected = reference_linear(**exact(arguments), dtype=torch.float64)
    for coarse in [False] + [True] * (name == "fp4" and backend.name == "native"):  # these take different kernels
        assert_near(linear(**arguments, dtype=kind, coarse=coarse, backend=backend.name), expected, dtype)


@pytest.mark.parametrize("rows", [(1, 1), (3, 1), (1, 17)], ids=str)
@pytest.mark.parametrize(
    ("name", "width", "form", "dtype", "ordered"),
    [
        ("zero4/32", 1856, "joined", FLOAT32, False),
        ("zero4/128", 321, "halves", FLOAT32, True),
        ("zero4/64", 190, "gated", BFLOAT16, True),
        ("zero8/row", 1091, "halves", FLOAT32, False),
        ("zero8/32", 200, "joined", FLOAT32, True),
        ("fp8/128", 1856, "gated", FLOAT32, False),
        ("fp8/row", 77, "joined", BFLOAT16, False),
        ("fp4", 1856, "halves", FLOAT32, False),
        ("fp4", 131, "joined", BFLOAT16, False),
    ],
    ids=str,
)
def test_linear_matches_float64(backend, name, width, form, dtype, ordered, rows):
    check_linear(backend, name, width, form, rows, dtype, ordered)


@pytest.mark.parametrize(
    ("name", "width"),
    [("zero4/128", 10304), ("zero4/row", 2688), ("zero8/1024", 2112), ("fp8/32", 450), ("fp8/256", 33), ("fp4", 1)],
)
def test_one_row_with_other_groups_and_widths(backend, name, width):
    check_linear(backend, name, width, "halves", (1, 1))


@pytest.mark.parametrize("name", ["fp8/row", "fp4"])
def test_every_small_float_has_its_exact_value(backend, name):
    weight = weight_of(name, 256, 64, device=backend.device)
    every = torch.arange(256, device=backend.device).to(torch.uint8)
    if name == "fp4":
        weight["codes"][:, 0], weight["scales"][:, 0] = every, every % 127
    else:
        weight["codes"][:, 0] = every.where(every & 127 != 127, 0)
    expected, x = weight.dequantize(), torch.eye(64, device=backend.device)[None, :2]
    result = linear(x=x, weights=[weight], dtype=FLOAT32, coarse=name == "fp4", backend=backend.name)
    torch.testing.assert_close(result[0].T, expected[:, :2], rtol=1e-6, atol=0)
    rows = embed(ids=every[None].long(), weight=weight, backend=backend.name)
    torch.testing.assert_close(rows[0], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize(
    ("name", "gated", "ordered"),
    [("zero4/32", True, True), ("zero8/row", False, False), ("fp8/128", True, False), ("fp4", False, False)],
    ids=str,
)
def test_experts_match_float64(backend, name, gated, ordered, tokens):
    arguments = test_experts.make(backend, tokens, gated, name, inner=37, count=3)
    if ordered:
        arguments |= {stack: reordered(arguments[stack], matrices=3) for stack in ("up", "down")}
    assert_near(experts.experts(**arguments, backend=backend.name), reference_experts(**exact(arguments)), FLOAT32)


def test_fp4_experts_of_a_bf16_model(backend):
    arguments = test_experts.make(backend, 1, False, "fp4", BFLOAT16, inner=37, count=3)
    result = experts.experts(**arguments, coarse=True, backend=backend.name)
    assert_near(result, reference_experts(**exact(arguments)), BFLOAT16)


@pytest.mark.parametrize("name", DOWNLOADED)
def test_embed(backend, name):
    weight = weight_of(name, 9, 323, device=backend.device)
    ids = torch.tensor([[8, 2**40], [0, 3], [-1, 9]], device=backend.device).T
    result = embed(ids=ids, weight=weight, backend=backend.name)
    assert_near(result, exact(weight.dequantize()[ids.clamp(0, 8)]), FLOAT32)


@pytest.mark.parametrize("tokens", [1, 17])
def test_the_entries_of_an_order_are_clamped(backend, tokens):
    if backend.name == "reference":
        pytest.skip("torch checks its own indices")
    weight, x = reordered(weight_of("zero4/32", 5, 70, device=backend.device)), backend.random(1, tokens, 70)
    expected, order = exact(x) @ exact(weight.dequantize()).T, weight["order"]
    order[order == 0], order[order == 69] = -(2**31), 2**31 - 1
    assert_near(linear(x=x, weights=[weight], dtype=FLOAT32, backend=backend.name), expected, FLOAT32)


def test_an_order_that_does_not_fit_is_refused():
    weight, x, ids = weight_of("zero4/32", 4, 8), torch.ones(1, 1, 8), torch.zeros(1, 1, 1, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"linear: the order of weights\[0\] must have shape \(0 or 1, 8\), got \(2,"):
        linear(x=x, weights=[reordered(weight, matrices=2)], dtype=FLOAT32, backend="reference")
    with pytest.raises(ValueError, match="linear: either all weights have an order or none has"):
        linear(x=x, weights=[weight, reordered(weight)], dtype=FLOAT32, backend="reference")
    with pytest.raises(ValueError, match=r"embed: the order of weight must have shape \(0, 8\), got \(1,"):
        embed(ids=ids[0].long(), weight=reordered(weight), backend="reference")
    up, down = weight_of("zero4/32", 3 * 4, 8), weight_of("zero4/32", 3 * 8, 4)
    layers = dict(up=up, down=reordered(down), count=3, activation="relu2", gated=False)
    with pytest.raises(ValueError, match=r"experts: the order of down must have shape \(0 or 3, 4\), got \(1,"):
        experts.experts(x=x, ids=ids, shares=ids.float(), **layers, backend="reference")
