"""Weights in every format, through the linear op and the embedding."""

import dataclasses

import pytest
import torch

from fastdecode.ops.embed import embed
from fastdecode.ops.linear import linear
from fastdecode.quantization import affine
from fastdecode.quantization.formats import FORMATS
from fastdecode.quantization.plain import plain
from fastdecode.quantization.weight import Weight
from tests.ops.backends import BFLOAT16, FLOAT16, FLOAT32, assert_near, exact
from tests.ops.references import reference_linear
from tests.ops.weights import PACKED, weight_of

FORMS = {  # width, sizes, groups, gated
    "joined": (192, [9, 1, 5, 18], 1, False),
    "halves": (1088, [22], 0, True),
    "gated-grouped": (128, [7, 7], 2, True),
    "split-groups": (192, [70], 4, False),
}


@pytest.mark.parametrize("rows", [(1, 1), (2, 2), (1, 17)], ids=str)
@pytest.mark.parametrize(
    ("packing", "form", "dtype"),
    [(packing, form, FLOAT32) for packing in ("plain", "int4") for form in FORMS]
    + [("int8", "joined", BFLOAT16), ("int8", "halves", FLOAT32), ("table4", "joined", FLOAT32)]
    + [("nested4", "halves", FLOAT32), ("nested4", "gated-grouped", BFLOAT16)],
    ids=str,
)
def test_matches_float64(backend, packing, form, rows, dtype):
    width, sizes, groups, gated = FORMS[form]
    width -= 4 * (packing in affine.BY_NAME and form != "gated-grouped")
    kind, outputs = backend.activations(dtype), sum(sizes) // (1 + gated)
    weights = [weight_of(packing, size, width, dtype, backend.device) for size in sizes]
    biases = [backend.random(*rows, sizes[0]), backend.random(sizes[1 % len(sizes)], dtype=dtype), None, None]
    arguments = dict(
        x=backend.sliced(*rows, width, dtype=kind),
        weights=weights,
        norm_weight=backend.random(width, dtype=dtype) if groups else None,
        eps=1e-2,
        groups=groups or 1,
        factor=0.7,
        offset=1.1,
        biases=biases[: len(sizes)],
        scales=[0.5, 2.0, 1.0, -1.0][: len(sizes)],
        activation="silu",
        gated=gated,
        residual=backend.random(*rows, outputs, dtype=kind),
        gains=backend.random(outputs, dtype=dtype),
    )
    expected = reference_linear(**exact(arguments), dtype=torch.float64)
    assert_near(linear(**arguments, dtype=kind, backend=backend.name), expected, dtype)


@pytest.mark.parametrize(
    ("packing", "width", "sizes", "options"),
    [
        ("int4", 4092, [9, 1, 5], {}),
        ("int4", 3 * 832, [5, 5], dict(groups=3, gated=True)),
        ("int8", 1476, [10], dict(gated=True)),
        ("int8", 2 * 448, [3, 6], dict(groups=2, center=True)),
        ("table4", 2624, [3, 6], {}),
        ("nested4", 2 * 896, [22], dict(groups=2, gated=True)),
    ],
    ids=str,
)
def test_one_row_by_words_matches_float64(backend, packing, width, sizes, options):
    if backend.name != "triton":
        pytest.skip("only Triton has a path of its own for these widths")
    weights = [weight_of(packing, size, width, device=backend.device) for size in sizes]
    arguments = dict(x=backend.sliced(1, 1, width), weights=weights, norm_weight=backend.random(width), **options)
    expected = reference_linear(**exact(arguments), dtype=torch.float64)
    assert_near(linear(**arguments, dtype=FLOAT32, backend=backend.name), expected, FLOAT32)


def test_codes_that_lie_between_words_are_read_by_bytes(backend):
    weight, x = weight_of("table4", 3, 1024, device=backend.device), backend.random(1, 1, 1024)
    codes = torch.cat([weight["codes"].new_zeros(1), weight["codes"].flatten()])[1:].view(3, -1)
    shifted = weight.format.weight(weight.shape, **weight.named_tensors() | {"codes": codes})
    expected = exact(x) @ exact(weight.dequantize()).T
    assert_near(linear(x=x, weights=[shifted], dtype=FLOAT32, backend=backend.name), expected, FLOAT32)


def test_formats_that_share_a_packing_share_a_call(backend):
    weights = [weight_of(name, 8, 192, device=backend.device) for name in ("table4/32", "table4", "table4/512")]
    x = backend.random(1, 2, 192)
    expected = exact(x) @ exact(torch.cat([weight.dequantize() for weight in weights])).T
    assert_near(linear(x=x, weights=weights, dtype=FLOAT32, backend=backend.name), expected, FLOAT32)


def test_the_layouts_are_the_documented_ones():
    codes = torch.zeros(1, 32, dtype=torch.uint8)
    codes[0, 0], codes[0, 16] = 0x21, 0x03
    ours = affine.INT4.weight((1, 33), codes=codes, scales=torch.tensor([[[2, 1], [10, 0]]]).half())
    assert ours.dequantize()[0, [0, 1, 2, 32]].tolist() == [3, 5, 1, 30]
    assert ours.nbytes == 32 + 8
    theirs = FORMATS["table4"].weight((1, 64), levels=torch.arange(16.0), scales=torch.tensor([2.0]), codes=codes)
    assert theirs.dequantize()[0, [0, 1, 32, 33]].tolist() == [4, 2, 0, 6]


@pytest.mark.parametrize(
    ("packing", "width", "dtype"),
    [
        *(("plain", width, dtype) for width, dtype in [(1, FLOAT32), (1031, BFLOAT16), (4096, FLOAT16)]),
        *((packing, 2688, FLOAT32) for packing in PACKED),
        *((packing, 70, FLOAT32) for packing in affine.BY_NAME),
    ],
    ids=str,
)
def test_embed(backend, packing, width, dtype):
    weight = weight_of(packing, 9, width, dtype, backend.device)
    ids = torch.tensor([[8, 2**40], [0, 3], [-1, 9]], device=backend.device).T
    result = embed(ids=ids, weight=weight, backend=backend.name)
    assert result.dtype == FLOAT32
    assert_near(result, exact(weight.dequantize()[ids.clamp(0, 8)]), FLOAT32)


def project(*weights):
    return linear(x=torch.ones(1, 1, weights[0].inputs), weights=weights, dtype=FLOAT32, backend="reference")


@pytest.mark.parametrize("name", ["plain", *PACKED])
def test_each_tensor_of_a_weight_is_checked_and_named(name):
    weight = weight_of(name, 3, 128)
    for part, tensor in weight.named_tensors().items():
        called = rf"the {part} of weights\[0\]" if weight.packed else r"weights\[0\]"
        for spoiled, fault in [(tensor[1:], "must have shape"), (tensor.long(), "must be torch")]:
            with pytest.raises((TypeError, ValueError), match=f"linear: {called} {fault}"):
                project(weight.format.weight(weight.shape, **weight.named_tensors() | {part: spoiled}))


UNLISTED = dataclasses.replace(affine.INT8, name="int9")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: affine.INT4.weight((3, 64), codes=torch.ones(3, 32)), r"int4 needs the tensors \['codes', 'scales'\]"),
        (lambda: Weight(affine.INT4, (3, 64), (torch.ones(3, 32), None)), "needs the tensors .* 'NoneType'"),
        (lambda: project(FORMATS["table4"].empty((2, 96))), "can't be in table4: its width must be a multiple of 64"),
        (lambda: project(FORMATS["table4/256"].empty((3, 64))), "whole blocks of 256, got 192"),
        (lambda: project(weight_of("int8", 3, 64), weight_of("int4", 3, 64)), r"weights\[1\] must be int8, got int4"),
        (lambda: project(weight_of("int8", 3, 64), weight_of("int8", 3, 60)), r"shape \(out, 64\), got \(3, 60\)"),
        (lambda: project(UNLISTED.empty((3, 64))), "'int9' is not listed"),
        (
            lambda: embed(ids=torch.ones(1, 1).long(), weight=plain(torch.ones(0, 4)), backend="reference"),
            r"embed: weight must have shape \(out, in\), got \(0, 4\)",
        ),
    ],
)
def test_a_bad_weight_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
