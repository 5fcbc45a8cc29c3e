"""Torch's real manager of CUDA graphs on a CPU, over CUDA calls that only keep records."""

import contextlib
import functools
import gc
import threading
import weakref
from unittest import mock

import torch

from fastdecode.engine.graphs import compiled, pools


class Card:
    """A graph replays the ops that ran while it was recorded. `streams.current` belongs to a thread."""

    def __init__(self):
        self.graphs, self.streams, self.default_stream = weakref.WeakSet(), threading.local(), Stream()
        self.recording = None

    def current_stream(self, device=None):
        return getattr(self.streams, "current", self.default_stream)

    @contextlib.contextmanager
    def record(self, graph, pool, stream, **_):
        graph.pool, graph.stream, self.recording = pool, stream, graph
        try:
            yield
        finally:
            self.recording = None

    def steps(self):
        """The live graphs, without the empty one by which each manager holds its pool."""
        return [graph for graph in self.graphs if graph.calls]

    def pools(self):
        return {graph.pool for graph in self.graphs}

    def backend(self, traced, inputs):
        def model(inputs):
            given = list(inputs)
            inputs.clear()
            if not self.recording:
                traced(*given)
            elif compiled._running:
                self.recording.calls.append(compiled._running[-1])
            else:
                self.recording.calls.append(functools.partial(traced, *given))
            return []

        settings = {"device_index": None, "is_backward": False, "is_inference": True, "stack_traces": []}
        run = pools.import_trees().cudagraphify_impl(model, inputs, range(len(inputs)), **settings)
        return lambda *inputs: run(list(inputs))


class Stream:
    def __init__(self, *_, **__):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Graph:
    def __init__(self):
        self.calls = []
        self.alive.add(self)

    def replay(self):
        for call in self.calls:
            call()


class Nothing(contextlib.nullcontext):
    def __init__(self, *_, **__):
        super().__init__()


@contextlib.contextmanager
def stub_card():
    card, trees, real = Card(), pools.import_trees(), torch.compile
    cuda = {
        "CUDAGraph": type("Counted", (Graph,), {"alive": card.graphs}),
        "Stream": Stream,
        "current_stream": card.current_stream,
        "graph": card.record,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: card.recording is not None,
        "set_stream": functools.partial(setattr, card.streams, "current"),
        **dict.fromkeys(["device", "StreamContext", "synchronize"], Nothing),
    }
    managers = ["_use_cuda_memory_pool_manager", "check_memory_pool", "clear_cublas_manager"]
    managers += ["disable_conv_cache_emptying"]
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(trees, **dict.fromkeys(managers, Nothing)),
        mock.patch.multiple(torch._C, create=True, _cuda_getCheckpointState=Nothing),
        mock.patch.multiple(torch._C, create=True, _set_cached_tensors_enabled=Nothing),
        mock.patch.multiple(torch._C, create=True, _tensors_data_ptrs_at_indices_equal=_same_addresses),
        mock.patch.object(trees.CUDAGraphTreeManager, "apply_checkpoint_execution_state_in_allocator", Nothing),
        mock.patch.object(trees.CUDAGraphNode, "_reconstruct_from_tensor_metadata", Nothing),
        mock.patch.object(torch, "compile", lambda code, mode, **rest: real(code, backend=card.backend, **rest)),
        mock.patch.object(pools, "GRAPH_DEVICES", ("cpu",)),
        mock.patch.object(pools, "_manager_class", functools.cache(pools._manager_class.__wrapped__)),
    ):
        try:
            yield card
        finally:
            gc.collect()  # while the stubs are there to free what is left


def _same_addresses(tensors, addresses, indices):
    return all(tensors[index].data_ptr() == addresses[index] for index in indices)
