import io
import re
import runpy
from pathlib import Path

import pytest

from tests.support import smollm2, torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments, typed=""):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.download
def test_the_chat_reuses_its_cache(run):
    printed = run("chat.py", smollm2(), typed="What is the capital of France?\nAnd of Italy?\n")
    assert "Paris" in printed and "Rome" in printed
    first, second = map(int, re.findall(r"(\d+) tokens from the cache", printed))
    assert first == 0 and second > 30


def test_the_rollouts_learn(run):
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", run("rollouts.py"))]
    assert rewards[0] < 0.35 and rewards[-1] > 0.6


def test_the_probe_finds_memory_in_each_mamba2_layer(run):
    found = re.findall(r"layer (\d):.*erased (\S+)", run("ssm_probe.py"))
    assert [layer for layer, _ in found] == ["0", "2", "4"]
    assert all(float(divergence) > 1e-6 for _, divergence in found)


def test_the_plot_of_memory_has_each_mamba2_layer(run, tmp_path):
    found = re.findall(r"layer (\d): half-lives from (\S+) to (\S+)", run("ssm_memory.py", str(tmp_path / "out.png")))
    assert [layer for layer, *_ in found] == ["0", "2", "4"]
    assert all(0 < float(low) < float(high) for _, low, high in found)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_own_hybrid_equals_its_uncached_forward(run, monkeypatch):
    monkeypatch.setattr("fastdecode.families.REGISTERED", {})
    assert "equal to the uncached forward: True" in run("own_hybrid.py")


@pytest.mark.download
def test_a_trained_model_on_three_ranks():
    smollm2()
    done = torchrun(3, str(EXAMPLES / "tensor_parallel.py"))
    assert done.returncode == 0 and done.stdout.count("Paris") == 1, done.stderr[-4000:]
