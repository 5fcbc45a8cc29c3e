import importlib.util
import os

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """An empty tuning cache, which this process hasn't read yet."""
    from fastdecode.kernels import tuning_cache

    monkeypatch.setenv("FASTDECODE_CACHE_DIR", str(tmp_path / "cache"))
    tuning_cache.choices.cache_clear()
    yield tmp_path / "cache"
    tuning_cache.choices.cache_clear()


@pytest.fixture
def triton_backend():
    """Triton as this process can run it: interpreted on the CPU, or on a GPU."""
    from tests.ops.backends import Backend
    from tests.rehearsal import interpreter

    if os.environ.get("TRITON_INTERPRET") == "1":
        interpreter.repair()
        return Backend("triton", "cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter or a CUDA device")
    return Backend("triton", "cuda")
