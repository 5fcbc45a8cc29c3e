import pytest
import torch
import torch.nn.functional as F

from fastdecode import ops
from fastdecode.ops.attention import append, attention
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near, assert_padding_is_zero, each_dtype, exact, poison_padding
from tests.ops.references import reference_attention

CACHES = ("keys", "values")
CASES = {
    "first-token": dict(tokens=1, lengths=[0], capacity=70),
    "split": dict(tokens=1, lengths=[150], capacity=300, kv_heads=2, group=3, half=12),
    "ragged": dict(tokens=1, lengths=[70, 9, -4, 3], counts=[1, 0, 6, -1], capacity=100, half=5),
    "past-the-ring": dict(tokens=1, lengths=[1000, 75], capacity=75, head_dim=80, half=40),
    "past-the-window": dict(tokens=1, lengths=[95, 20], capacity=90, window=67, positions=80),
    "window-of-one": dict(tokens=1, lengths=[5], capacity=8, window=1),
    "71-heads": dict(tokens=1, lengths=[21], capacity=40, group=71, head_dim=64, half=32),
    "wide-heads": dict(tokens=1, lengths=[40], capacity=50, group=14, head_dim=256, half=128),
    "widest-heads": dict(tokens=1, lengths=[20], capacity=24, group=8, head_dim=512, half=256),
    "longest-text": dict(tokens=1, lengths=[2**31 - 1], capacity=23, head_dim=7, positions=5),
    "prompt": dict(tokens=70, lengths=[0], capacity=80, group=2, half=12),
    "ragged-chunk": dict(tokens=9, lengths=[70, -1, 4], counts=[12, 4, 0], capacity=90, kv_heads=2, half=5),
    "chunk-past-the-ring": dict(tokens=50, lengths=[33, 2], counts=[50, 21], capacity=13, group=3, half=12),
    "chunk-past-the-window": dict(tokens=40, lengths=[85], capacity=90, window=19, group=4, positions=110),
    "draft-past-the-ring": dict(tokens=4, lengths=[33, 2], counts=[3, 4], capacity=3, group=3, half=12),
    "chunk-of-71-heads": dict(tokens=2, lengths=[6], capacity=9, group=71, head_dim=7, half=3),
    "whole-tiles-around-the-ring": dict(tokens=5, lengths=[375, 64], counts=[5, 2], capacity=230, positions=360),
    "whole-tiles-in-the-window": dict(tokens=230, lengths=[9], counts=[225], capacity=200, window=170, group=1),
    "chunk-of-wide-heads": dict(tokens=3, lengths=[2**31 - 2], capacity=35, head_dim=256, half=128),
}


def make(
    backend,
    dtype,
    tokens,
    lengths,
    capacity,
    counts=None,
    kv_heads=1,
    group=2,
    head_dim=24,
    half=0,
    window=0,
    positions=0,
):
    batch, kind = len(lengths), backend.activations(dtype)
    q = backend.sliced(batch, tokens, kv_heads, group, head_dim, dtype=kind)
    k, v = (backend.sliced(batch, tokens, kv_heads, head_dim, dtype=kind) for _ in range(2))
    poison_padding(counts, q, k, v)
    keys, values = (backend.random(batch, kv_heads, capacity, head_dim, dtype=dtype) for _ in range(2))
    poison_padding(lengths, keys.transpose(1, 2), values.transpose(1, 2))
    angles = backend.random(batch, tokens, half, scale=3)
    rotation = torch.stack([angles.cos(), angles.sin()], 2) if half else None
    key_bias = backend.random(kv_heads * group, positions) if positions else None
    arguments = dict(q=q, k=k, v=v, keys=keys, values=values, rotation=rotation, key_bias=key_bias, window=window)
    return arguments | dict(lengths=backend.integers(lengths), counts=backend.integers(counts), scale=head_dim**-0.5)


def in_float64(arguments):
    """A copy for the reference. The caches keep their dtype, because new keys are rounded to it."""
    caches = {name: arguments[name].to("cpu", copy=True) for name in CACHES}
    return {name: exact(value) for name, value in arguments.items()} | caches


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def check(backend, arguments, precision):
    wanted = in_float64(arguments)
    result = attention(**arguments, backend=backend.name)
    assert result.dtype == arguments["q"].dtype and result.is_contiguous()
    assert_near(result, reference_attention(**wanted), precision)
    assert_near(arguments["keys"], wanted["keys"], arguments["keys"].dtype)
    assert_same(arguments["values"], wanted["values"])
    return result


@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(backend, case, dtype):
    result = check(backend, make(backend, dtype, **CASES[case]), dtype)
    assert_padding_is_zero(result, CASES[case].get("counts"))


@pytest.mark.parametrize("case", ["split", "ragged-chunk"])
@pytest.mark.parametrize(("activations", "cache"), [(FLOAT32, BFLOAT16), (BFLOAT16, FLOAT32)], ids=str)
def test_mixed_dtypes(backend, case, activations, cache):
    arguments = make(backend, activations, **CASES[case])
    check(backend, arguments | {name: arguments[name].to(cache) for name in CACHES}, BFLOAT16)


@pytest.mark.parametrize("case", ["first-token", "split", "ragged", "ragged-chunk", "draft-past-the-ring"])
def test_sinks_that_take_nothing_a_part_or_everything(backend, case):
    arguments = make(backend, FLOAT32, **CASES[case] | {"kv_heads": 2, "group": 2})
    result = check(backend, arguments | {"sinks": torch.tensor([-200, 0.5, 4, 200], device=backend.device)}, FLOAT32)
    assert_padding_is_zero(result, CASES[case].get("counts"))


@pytest.mark.parametrize(("half", "normed"), [(32, True), (128, False), (0, True)])
def test_a_prompt_of_wide_heads_whose_queries_are_rotated_first(backend, half, normed):
    shape = dict(tokens=19, lengths=[30, 0, 5], counts=[19, 7, 0], capacity=40, kv_heads=2, group=3, head_dim=256)
    norms = {name: backend.random(256) for name in ("q_norm", "k_norm") if normed}
    result = check(backend, make(backend, BFLOAT16, **shape, half=half) | norms, BFLOAT16)
    assert_padding_is_zero(result, shape["counts"])


@pytest.mark.parametrize("case", ["split", "chunk-past-the-window"])
@pytest.mark.parametrize("offset", [-120.0, 120.0])
def test_scores_beyond_the_range_of_exp(backend, case, offset):
    arguments = make(backend, FLOAT32, **{**CASES[case], "positions": 200})
    arguments["key_bias"] += offset
    check(backend, arguments, FLOAT32)


def naive(q, k, v, angles, window, key_bias=None):
    """Attention over a whole text, with RoPE as a complex product. q, k, v: (batch, T, heads or kv_heads, head_dim)."""
    q, k, v, angles = exact([q, k, v, angles])

    def rotate(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles[:, :, None])
        return torch.cat([turned.real, turned.imag], -1)

    seen = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril().triu(1 - window)
    mask = seen if key_bias is None else key_bias[:, None].where(seen, -torch.inf)
    heads_first = (tensor.transpose(1, 2) for tensor in (rotate(q), rotate(k), v))
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize(("capacity", "window"), [(30, None), (7, None), (9, 5)])
def test_a_text_in_pieces_matches_torch(backend, capacity, window):
    q, k, v, angles = (backend.random(1, 21, *shape) for shape in [(4, 10), (2, 10), (2, 10), (5,)])
    caches = [torch.full((1, 2, capacity, 10), torch.nan, device=backend.device) for _ in range(2)]
    pieces = []
    for start, stop in [(0, 11), (11, 12), (12, 20), (20, 21)]:
        *new, part = (tensor[:, start:stop] for tensor in (q, k, v, angles))
        options = dict(cos=part.cos(), sin=part.sin(), window=window, backend=backend.name)
        pieces.append(ops.cached_attention(*new, *caches, backend.integers([start]), **options))
    assert_near(torch.cat(pieces, 1), naive(q, k, v, angles, window or capacity), FLOAT32)


def test_reference_adds_the_key_bias_by_position():
    q, k, v, key_bias = (torch.randn(s, dtype=torch.float64) for s in [(1, 8, 4, 6), *[(1, 8, 2, 6)] * 2, (4, 8)])
    caches = {name: torch.zeros(1, 2, 3, 6, dtype=torch.float64) for name in CACHES}
    pieces = []
    for start in (0, 4):
        new = {name: whole[:, start : start + 4] for name, whole in dict(q=q.unflatten(2, (2, 2)), k=k, v=v).items()}
        pieces.append(
            reference_attention(**new, **caches, lengths=torch.tensor([start]), key_bias=key_bias, scale=6**-0.5)
        )
    torch.testing.assert_close(torch.cat(pieces, 1).flatten(2, 3), naive(q, k, v, torch.zeros(1, 8, 3), 3, key_bias))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(1, 1, 3, 8)}, ValueError, "2 KV heads must divide the 3 query heads"),
        ({"key_cache": torch.ones(1, 2, 5, 4)}, ValueError, r"shape \(1, 2, capacity, 8\), got \(1, 2, 5, 4\)"),
        ({"value_cache": torch.ones(1, 5, 2, 8).transpose(1, 2)}, ValueError, "must be contiguous, got strides"),
        ({"lengths": torch.zeros(1, dtype=torch.int64)}, TypeError, "torch.int32, got torch.int64"),
        ({"cos": torch.ones(1, 1, 5), "sin": torch.ones(1, 1, 5)}, ValueError, "at most 8 channels .* got 10"),
        ({"window": 0}, ValueError, "positive or None, got 0"),
    ],
)
def test_bad_arguments(change, error, message):
    shapes = dict(q=(1, 1, 4, 8), k=(1, 1, 2, 8), v=(1, 1, 2, 8), key_cache=(1, 2, 5, 8), value_cache=(1, 2, 5, 8))
    arguments = {name: torch.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(error, match=message):
        ops.cached_attention(**{**arguments, "lengths": torch.zeros(1, dtype=torch.int32), **change})


def with_norms_and_a_cap(backend, arguments):
    q_norm, k_norm = (backend.random(arguments["q"].shape[4], scale=0.3) for _ in range(2))
    return arguments | dict(q_norm=q_norm, k_norm=k_norm, eps=0.1, offset=1.0, cap=1.5)


def verify_then_append(backend, arguments):
    before = in_float64(arguments)
    result = attention(**arguments, commit=False, backend=backend.name)
    for name in CACHES:
        assert_same(arguments[name], before[name])
    unused = {"q", "q_norm", "key_bias", "scale", "window", "cap"}
    append(**{name: arguments[name] for name in arguments.keys() - unused}, backend=backend.name)
    return result


@pytest.mark.parametrize("case", ["past-the-ring", "ragged-chunk", "draft-past-the-ring"])
def test_verify_with_norms_and_a_cap_and_then_append(backend, case):
    arguments = with_norms_and_a_cap(backend, make(backend, FLOAT32, **CASES[case]))
    wanted = in_float64(arguments)
    assert_near(verify_then_append(backend, arguments), reference_attention(**wanted), FLOAT32)
    for name in CACHES:
        assert_near(arguments[name], wanted[name], FLOAT32)
