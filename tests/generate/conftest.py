import pytest
import torch


@pytest.fixture
def traced(monkeypatch):
    """Dynamo with no Inductor behind it, which is quick. Yields the graphs that it captures."""
    captured, compile_for_real = [], torch.compile

    def compile_eagerly(function, *, mode, **options):
        assert mode == "reduce-overhead" and options["fullgraph"]
        return compile_for_real(function, backend=lambda graph, _: captured.append(graph) or graph, **options)

    monkeypatch.setattr(torch, "compile", compile_eagerly)
    return captured
