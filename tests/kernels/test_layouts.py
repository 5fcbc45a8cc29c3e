"""The layouts of downloaded checkpoints, on the paths that only Triton has: unpacking, tuning and the first check."""

import itertools
from dataclasses import replace

import pytest
import torch

from fastdecode.blocks.decoder import mapped
from fastdecode.blocks.projection import Plain
from fastdecode.engine.graphs.scratch import one_layer_of_each_kind
from fastdecode.kernels import linear_unfused, tuning, tuning_cache
from fastdecode.kernels.unpack import unpack
from tests.ops.backends import FLOAT32, assert_near, exact
from tests.ops.references import reference_linear
from tests.ops.weights import DOWNLOADED, reordered, weight_of
from tests.rehearsal.models import ORDERED, toy, unwritten_decoder
from tests.rehearsal.wrappers import triton_linear


def check(**arguments):
    assert_near(
        triton_linear(**arguments, dtype=FLOAT32), reference_linear(**exact(arguments), dtype=torch.float64), FLOAT32
    )


@pytest.mark.parametrize("name", DOWNLOADED)
def test_unpacking_is_exact(triton_backend, name):
    weight = weight_of(name, 19, 323, device=triton_backend.device)
    torch.testing.assert_close(unpack(weight, FLOAT32), weight.dequantize(), rtol=0, atol=0)


def test_a_long_prompt_is_reordered_after_its_layer_norm(triton_backend, monkeypatch):
    monkeypatch.setattr(linear_unfused, "_PACKED_ROWS", 16)
    weight, random = reordered(weight_of("zero4/32", 5, 70, device=triton_backend.device)), triton_backend.random
    norm = dict(norm_weight=random(70), norm_bias=random(70), center=True, factor=2.0, offset=1.0, eps=1e-5)
    check(x=random(1, 17, 70), weights=[weight], **norm)


@pytest.mark.parametrize("size", [1e-15, 1e10])
@pytest.mark.parametrize("name", ["fp8/128", "fp4"])
def test_one_row_has_room_for_small_and_large_inputs(triton_backend, name, size):
    weight, x = weight_of(name, 4, 1024, device=triton_backend.device), triton_backend.random(1, 1, 1024)
    result = triton_linear(x=x * size, weights=[weight], dtype=FLOAT32)
    assert_near(result / size, exact(x) @ exact(weight.dequantize()).T, FLOAT32)


def test_each_format_is_tuned_by_itself_and_its_candidates_agree(triton_backend):
    countdown, x = itertools.count(1000, -50), triton_backend.random(1, 1, 1024)
    with tuning.enabled(lambda call: next(countdown)):
        for name in ("zero4/32", "zero4/128", "fp8/row", "fp4"):
            check(x=x, weights=[weight_of(name, 8, 1024, device=triton_backend.device)])
    assert next(countdown) == 1000 - 50 * 4 * 3  # two tilings and the unfused way, none of them dropped
    assert len(tuning_cache.choices(x.device).names) == 4


def test_the_first_check_takes_a_layer_for_each_format_and_not_for_each_order():
    names = ["zero4/128" + ORDERED] * 2 + ["zero4/128", "zero4/256", "zero8/row", "fp8/row"]
    decoders = [unwritten_decoder(toy("Llama-3.2-1B"), FLOAT32, "cpu", name) for name in names]
    layers = [decoder.layers[0] for decoder in decoders]
    layers[1] = mapped(layers[1], Plain, lambda part: replace(part, order=7))
    assert len(one_layer_of_each_kind(replace(decoders[0], layers=tuple(layers))).layers) == len(names) - 1
