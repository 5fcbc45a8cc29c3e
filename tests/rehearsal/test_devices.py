"""The rehearsal's checks of several devices pass, and can fail."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")

from fastdecode.blocks import split
from fastdecode.engine.graphs.relay import Relay
from tests.rehearsal import devices, inductor
from tests.rehearsal.models import toy

SHAPE = toy("Nemotron-H-8B") | {"n_groups": 2, "mamba_num_heads": 4}


@pytest.mark.skipif(not inductor.available(), reason=inductor.SKIPPED)
def test_a_layer_on_the_wrong_card_and_a_wait_for_the_host_are_found(monkeypatch):
    def swapped(decoder):
        first, second = decoder.stages
        return replace(decoder, stages=(first, replace(second, norm=first.layers[0].blocks[0].norm)))

    row = devices.in_stages(SHAPE, "int8")
    assert (row["faults"], row["stages"], row["state on"]) == ("", 2, "cuda:0, cuda:1")
    assert "linear.default mixes cuda:0 and cuda:1" in devices.in_stages(SHAPE, "plain", swapped)["faults"]
    real = Relay.__call__
    monkeypatch.setattr(Relay, "__call__", lambda relay: (real(relay), relay._batches[0].hidden.cpu()))
    assert "through the host" in devices.in_stages(SHAPE, "plain")["faults"]


def test_a_collective_too_many_is_found(monkeypatch):
    assert devices.as_a_rank(SHAPE, lowers=False)["faults"] == ""
    real = split.all_reduce
    monkeypatch.setattr(split, "all_reduce", lambda *given: (real(*given), real(*given)))
    assert "all-reduces" in devices.as_a_rank(SHAPE, lowers=False)["faults"]
