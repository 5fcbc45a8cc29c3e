import contextlib

import pytest
import torch

from fastdecode.native import library
from tests.ops.backends import INTERPRETED, Backend
from tests.support import MAIN_BUILDS

_BACKENDS = [
    "reference",
    pytest.param("triton", marks=INTERPRETED),
    pytest.param("triton-reversed", marks=INTERPRETED),
    pytest.param("triton-cuda", marks=pytest.mark.gpu),
    *(f"native-{variant}" for variant in MAIN_BUILDS),
]


@pytest.fixture(params=_BACKENDS)
def backend(request, monkeypatch):
    """Every way to run an op: each backend, the main builds of the native one, and the interpreter in both orders.

    The reversed order also takes the tiles of sm_90.
    """
    name, _, variant = request.param.partition("-")
    order = contextlib.nullcontext()
    if name == "native":
        monkeypatch.setenv(library.OVERRIDE, variant)
    if name == "triton" and variant != "cuda":
        from tests.rehearsal import interpreter

        interpreter.repair()
        if variant == "reversed":
            if request.node.callspec.params.get("dtype", torch.float32) != torch.float32:
                pytest.skip("the order of programs is the same matter in every dtype")
            order = interpreter.reversed_grid()
            monkeypatch.setattr("fastdecode.kernels.common.is_hopper", lambda device: True)
    with order:
        yield Backend(name, "cuda" if variant == "cuda" else "cpu", variant)
