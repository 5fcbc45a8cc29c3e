import gc
import importlib.util
import os
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports triton
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    from tests.rehearsal import guards, interpreter

    interpreter.repair()
    guards.install()
if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    # The same examples in each run, and no limit on time that a busy machine could miss.
    settings.register_profile(
        "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("repeatable")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--first-cases", action="store_true", help="run one case of each test, but all of the families'")


def _first_cases(items):
    """For a second run on other versions, where the cases of one test seldom differ unless they are model families."""
    seen = set()
    for item in items:
        test = (item.path, item.originalname)
        if item.path.name == "test_oracle.py" or "every_family" in item.originalname:
            yield item
        elif test not in seen and not any(map(_skips, item.iter_markers())):
            seen.add(test)
            yield item


def _skips(mark):
    return mark.name == "skip" or (mark.name == "skipif" and mark.args[0])


@pytest.hookimpl(trylast=True)  # after -k has chosen
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
            item.add_marker(pytest.mark.skip(reason="needs two CUDA devices"))
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="run with --slow"))
    if config.getoption("--first-cases"):
        items[:] = _first_cases(items)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the tests, torch and transformers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def traced(monkeypatch):
    """Dynamo with no Inductor behind it, which is quick. Yields the graphs that it captures."""
    captured, compile_for_real = [], torch.compile

    def compile_eagerly(function, *, mode, **options):
        assert mode == "reduce-overhead" and options["fullgraph"]
        return compile_for_real(function, backend=lambda graph, _: captured.append(graph) or graph, **options)

    monkeypatch.setattr(torch, "compile", compile_eagerly)
    return captured
