"""The linear op's packed weights and further arguments."""

import pytest
import torch

from fastdecode.ops.embed import embed
from fastdecode.ops.linear import linear, reference
from fastdecode.ops.packing import GROUP_COLUMNS, padded_width, unpack
from tests.ops.backends import BFLOAT16, FLOAT32, assert_near, exact, exact_weights

PACKED = ["int8", "int4", "table4", "nested4"]


def weight_of(packing, rows, width, dtype=FLOAT32, device="cpu"):
    """A random weight and its tables, with values of about width^-0.5."""
    size = width**-0.5
    if packing == "plain":
        return (torch.randn(rows, width) * size).to(device, dtype), []
    codes = torch.randint(256, (rows, padded_width(width) // (1 if packing == "int8" else 2)), dtype=torch.uint8)
    if packing in GROUP_COLUMNS:
        spread = (0.5 + torch.rand(rows, padded_width(width) // GROUP_COLUMNS[packing])) * size
        tables = [torch.stack([2 * spread / (255 if packing == "int8" else 15), -spread], dim=-1).half()]
    elif packing == "table4":
        tables = [torch.rand(rows * width // 64) * size, torch.randn(16)]
    else:
        blocks = rows * width // 64
        tables = [
            torch.randint(256, (blocks,), dtype=torch.uint8),
            torch.randn(16),
            torch.rand(-(-blocks // 256)) * size,
        ]
        tables += [torch.randn(256), torch.tensor([size])]
    return codes.to(device), [table.to(device) for table in tables]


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
    width -= 4 * (packing in GROUP_COLUMNS and form != "gated-grouped")
    kind, outputs = backend.activations(dtype), sum(sizes) // (1 + gated)
    weights, tables = zip(*(weight_of(packing, size, width, dtype, backend.device) for size in sizes), strict=True)
    biases = [backend.random(*rows, sizes[0]), backend.random(sizes[1 % len(sizes)], dtype=dtype), None, None]
    arguments = [
        *(backend.sliced(*rows, width, dtype=kind), list(weights), biases[: len(sizes)]),
        *(backend.random(width, dtype=dtype) if groups else None, None, 1e-2, groups or 1, False, "silu", gated),
        backend.random(*rows, outputs, dtype=kind),
    ]
    tables = [table for each in tables for table in each]
    extras = [packing, 0.7, 1.1, [0.5, 2.0, 1.0, -1.0][: len(sizes)], backend.random(outputs, dtype=dtype)]
    expected = reference(*exact(arguments), torch.float64, exact_weights(tables), *exact(extras))
    assert_near(linear(*arguments, kind, backend.name, tables, *extras), expected, dtype)


def test_the_layouts_are_the_documented_ones():
    codes = torch.zeros(1, 32, dtype=torch.uint8)
    codes[0, 0], codes[0, 16] = 0x21, 0x03
    pairs = torch.tensor([[[2, 1], [10, 0]]]).half()
    assert unpack(codes, "int4", [pairs], 33, slice(None))[0, [0, 1, 2, 32]].tolist() == [3, 5, 1, 30]
    tables = [torch.tensor([2.0]), torch.arange(16.0)]
    assert unpack(codes, "table4", tables, 64, slice(None))[0, [0, 1, 32, 33]].tolist() == [4, 2, 0, 6]


@pytest.mark.parametrize("packing", PACKED)
def test_an_embedding(backend, packing):
    weight, tables = weight_of(packing, 9, 128, device=backend.device)
    ids = torch.tensor([[8, 0], [3, 11]], device=backend.device)
    expected = unpack(weight, packing, tables, 128, slice(None))[ids.clamp(max=8)]
    assert_near(embed(ids, weight, backend.name, packing, tables, 128), expected, FLOAT32)


@pytest.mark.parametrize(
    ("packing", "spoil", "message"),
    [
        ("int4", lambda tables: [], "expected 1 tables, got 0"),
        ("int8", lambda tables: [tables[0][1:]], r"scales of weights\[0\] must have shape \(3, 2, 2\)"),
        ("table4", lambda tables: [tables[0][1:], tables[1]], r"blocks of weights\[0\] must be a power of two"),
        ("nested4", lambda tables: [*tables[:3], tables[3][1:], tables[4]], r"table 3 .* shape \(256\)"),
    ],
)
def test_bad_tables(packing, spoil, message):
    weight, tables = weight_of(packing, 3, 128)
    first = (torch.ones(1, 1, 128), [weight], [], None, None, 0.0, 1, False, "none", False, None, FLOAT32)
    with pytest.raises(ValueError, match=message):
        linear(*first, "reference", spoil(tables), packing)
