"""Graphs that are recorded, replayed and freed beside each other."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastdecode
from fastdecode.measure.timing import synchronize
from tests.gpu.devices import another_stream, pair_on
from tests.models import prompts, with_foreign_head


def model_on(device, name="llama"):
    return pair_on(device, name)[0]


def text(model, rows, **settings):
    batch = {name: tensor.to(model.device) for name, tensor in prompts(*range(3, 3 + rows)).items()}
    return model.generate(**batch, max_new_tokens=24, **settings).tolist()


def private_pools():
    """The private pools of CUDA's allocator. A CPU has none."""
    gc.collect()
    if not torch.cuda.is_initialized():
        return set()
    torch.cuda.empty_cache()
    return {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()} - {(0, 0)}


@pytest.mark.parametrize("foreign", [False, True], ids=["opaque", "traced"])
def test_a_models_pools_are_freed_while_another_model_lives(device, foreign):
    kept, model = model_on(device), model_on(device)
    expected, before = text(kept, 1), private_pools()
    text(with_foreign_head(model) if foreign else model, 20)
    own = private_pools() - before
    fastdecode.unpatch(model)
    assert bool(own) == (device.type == "cuda") and not own & private_pools()
    assert text(kept, 1) == expected


def test_a_graph_with_cublas_outlives_the_recording_and_freeing_of_others(device):
    model, other = model_on(device), model_on(device)
    expected = text(model, 20)
    text(model, 20, do_sample=True)
    text(other, 20)
    fastdecode.unpatch(other)
    private_pools()
    filler = [torch.full((1 << 23,), torch.nan, device=device) for _ in range(8)]  # takes the place of what was freed
    assert text(model, 20) == expected
    assert all(each.isnan().all() for each in filler)


def test_threads_record_and_replay_at_once_on_their_own_streams(device):
    def work(rows):
        with another_stream(device):
            return [text(model, rows) for _ in range(4)]

    sizes, model = [1, 2, 4, 20], model_on(device, "nemotron_h")
    expected = [[text(model, rows)] * 4 for rows in sizes]
    model = model_on(device, "nemotron_h")
    synchronize(device)
    with ThreadPoolExecutor(len(sizes)) as threads:
        assert list(threads.map(work, sizes)) == expected
    assert all(step.graph for step in fastdecode.explain(model).steps)
