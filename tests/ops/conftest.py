import contextlib
import importlib.util
import os

import pytest
import torch

from fastdecode.native import library
from tests.ops.backends import Backend

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = pytest.mark.skipif(
    not _HAS_TRITON or os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter"
)
_BACKENDS = [
    "reference",
    pytest.param("triton", marks=_INTERPRETED),
    pytest.param("triton-reversed", marks=_INTERPRETED),
    pytest.param("triton-cuda", marks=pytest.mark.gpu),
    *(f"native-{variant}" for variant in library.variants()),
]


@pytest.fixture(params=_BACKENDS)
def backend(request, monkeypatch):
    """Every way to run an op: each backend, each build of the native one, and the interpreter in both orders."""
    name, _, variant = request.param.partition("-")
    order = contextlib.nullcontext()
    if name == "native":
        monkeypatch.setenv(library.OVERRIDE, variant)
    if name == "triton" and variant != "cuda":
        from bench.rehearsal import interpreter

        interpreter.repair()
        if variant == "reversed":
            if request.node.callspec.params.get("dtype", torch.float32) != torch.float32:
                pytest.skip("the order of programs is the same matter in every dtype")
            order = interpreter.reversed_grid()
    with order:
        yield Backend(name, "cuda" if variant == "cuda" else "cpu", variant)
