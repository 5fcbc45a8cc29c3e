import pytest
import torch

from fastdecode.ops.dropout import dropout
from tests.ops.backends import assert_near, each_dtype, exact


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


@each_dtype
@pytest.mark.parametrize(("width", "site", "rate"), [(21, 0, 0.3), (1100, 1, 0.05), (64, 2**31 - 1, 1.0)])
def test_every_backend_has_the_same_masks(backend, dtype, width, site, rate):
    x = backend.sliced(2, 3, width, dtype=backend.activations(dtype))
    seeds = backend.integers([2**31 - 1, 12345])
    lengths = backend.integers([0, 10_000_000])
    factors = dropout(torch.ones(x.shape), exact(seeds), exact(lengths), site, rate, "reference")
    expected = exact(x) * factors
    actual = dropout(x, seeds, lengths, site, rate, backend.name)
    assert_near(actual, expected, x.dtype)
    assert (actual == 0).cpu().equal(expected == 0)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_have_the_rate_and_are_independent(rate):
    ones = torch.ones(8, 64, 512)
    masks = torch.stack(
        [dropout(ones, integers(*range(8)), integers(0).repeat(8), site, rate, "reference") for site in range(4)]
    )
    torch.testing.assert_close(masks.unique(), torch.tensor([0, 1 / (1 - rate)]))
    scores = ((masks == 0).double() - rate) / (rate * (1 - rate)) ** 0.5
    five_sigma = 5 / (0.75 * scores.numel()) ** 0.5
    assert scores.mean().abs() < five_sigma
    for axis in range(4):  # neighbouring sites, seeds, positions and columns
        assert (scores * scores.roll(1, axis)).mean().abs() < five_sigma


def test_a_token_has_one_mask_however_the_text_is_cut():
    x = torch.randn(1, 5, 40)
    whole = dropout(x, integers(7), integers(3), 2, 0.5, "reference")
    assert dropout(x[:, 4:], integers(7), integers(7), 2, 0.5, "reference").equal(whole[:, 4:])


def test_a_bad_rate_is_refused():
    with pytest.raises(ValueError, match=r"rate must be from 0 to 1, got 1\.5"):
        dropout(torch.ones(1, 1, 4), integers(0), integers(0), 0, 1.5, "reference")
