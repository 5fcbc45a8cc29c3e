"""The verdicts, logs and archive of bench/gpu.py, with planted stages that run in real processes."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from types import SimpleNamespace

import pytest
import torch

import fastdecode
from bench import gpu, report
from bench.stages import gpu_tests, headline
from bench.stages.process import Stage
from bench.stages.records import ROOT, Records
from bench.stages.setting import Setting
from tests.rehearsal import verdicts

PLANTED = """
import os, subprocess, sys, time

RATE = {"shape": "Nemotron-H-8B", "system": "fastdecode", "batch": 1, "% of bandwidth": 50.0}

def raising(error):
    def measure():
        raise error from KeyError("the first cause")
    return measure

def sound(setting):
    print("on stdout")
    print("on stderr", file=sys.stderr)
    return setting.attempt_all([(RATE, lambda: {"ops": [{"op": "linear"}]} | setting.target("80%", False))])

def faulty(setting):
    return setting.attempt_all([({}, raising(ValueError("x" * 500 + "\\nthe last line"))), (RATE, dict)])

def out_of_memory(setting):
    return setting.attempt_all([({}, raising(MemoryError("no room")))])

def failing_peer(setting):
    return setting.attempt_all([({"system": "stock compiled"}, raising(ValueError("theirs")))])

def skipped(setting):
    yield {"note": "skipped: needs a CUDA build"}

def short(setting):
    yield next(setting.attempt_all([(RATE, dict), ({"shape": "second"}, dict)]))

def empty(setting):
    return []

def raises(setting):
    yield RATE
    raise ValueError("outside any case")

def crashes(setting):
    yield RATE
    os.abort()

def hangs(setting):
    def wait_in_the_stage():
        subprocess.Popen([sys.executable, "-c", "import time\\ndef in_the_child(): time.sleep(60)\\nin_the_child()"])
        with setting.records.path("jsonl").open("a") as file:
            file.write('{"shape": "half a li')
        (setting.records.folder / "pid").write_text(str(os.getpid()))
        time.sleep(60)
    return setting.attempt_all([(RATE, dict), ({"shape": "second"}, wait_in_the_stage)])

def caches(setting):
    yield {"cache": os.environ.get("TRITON_CACHE_DIR")}
"""


@pytest.fixture
def out(tmp_path, monkeypatch):
    (tmp_path / "planted_stages.py").write_text(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path / "out"


def run(out, names, *flags, **options):
    stages = {name: Stage(f"planted_stages:{name}", 60, **options) for name in names}
    return gpu.run(stages, gpu.parse(["--out", str(out), *flags]), "a planted card", time.monotonic())


def archived(out):
    with tarfile.open(out / "report.tar.gz") as archive:
        return {entry.name.removeprefix("report/"): archive.extractfile(entry).read().decode() for entry in archive}


def setting_in(folder, toy=False):
    return Setting(Records(folder, "stage", toy), toy, None, False, time.monotonic() + 120)


def test_a_missed_target_is_shown_and_passes(out, capsys):
    out.mkdir()
    (out / "unrelated.txt").write_text("")
    assert run(out, ["sound"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-3:] == [f"Archive: {out / 'report.tar.gz'}", "Missed target in sound: 80%", "Passed: sound."]
    files = archived(out)
    assert (files["sound.stdout.txt"], files["sound.stderr.txt"]) == ("on stdout\n", "on stderr\n")
    assert "linear" in files["report.md"] and "Nemotron-H-8B, fastdecode, batch 1: 50%" in files["sound.svg"]
    assert "unrelated.txt" not in files and not any("toy" in text for text in (files["report.md"], *files))


@pytest.mark.parametrize(
    ("stage", "status", "words"),
    [
        ("out_of_memory", 3, "INCOMPLETE: out_of_memory (MemoryError: no room)"),
        ("failing_peer", 3, "INCOMPLETE: failing_peer (ValueError: theirs)"),
        ("skipped", 3, "INCOMPLETE: skipped (skipped: needs a CUDA build)"),
        ("short", 3, "INCOMPLETE: short (gave 1 of 2 rows)"),
        ("empty", 3, "INCOMPLETE: empty (gave no rows)"),
        ("faulty", 1, "FAILED: faulty (ValueError: xxx"),
        ("raises", 1, "FAILED: raises (exited with status 1)"),
        ("crashes", 1, "FAILED: crashes (died of signal 6"),
        ("absent", 1, "FAILED: absent (exited with status 1)"),
    ],
)
def test_what_is_not_a_pass(out, capsys, stage, status, words):
    assert run(out, [stage, "sound"]) == status
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"Not a pass. {words}")
    assert json.loads(archived(out)["report.json"])["sound"]["verdict"] == "passed"


def test_tracebacks_are_kept_whole_and_a_case_costs_only_its_row(out):
    run(out, ["faulty", "raises", "crashes"])
    files = archived(out)
    assert all(part in files["faulty.tracebacks.txt"] for part in ("the first cause", "x" * 500, "the last line"))
    assert len(files["faulty.jsonl"].splitlines()) == 2
    assert "outside any case" in files["raises.stderr.txt"] and "in crashes" in files["crashes.stderr.txt"]


def test_a_fallback_is_a_fault_and_keeps_its_traceback(tmp_path, monkeypatch):
    setting = setting_in(tmp_path, toy=True)
    explanation = SimpleNamespace(fallbacks={"capture failed": 1}, tracebacks={"capture failed": "its traceback"})
    monkeypatch.setattr(fastdecode, "explain", lambda model: explanation)
    (row,) = setting.attempt_all([({}, lambda: {"device": setting.model("Llama-3.2-1B").device.type, "faults": "own"})])
    assert row == {"device": "cpu", "faults": "own; fell back, because capture failed"}
    assert "its traceback" in setting.records.text("tracebacks.txt")


def test_a_stage_that_is_cut_off_keeps_its_rows_and_its_stacks(out, capsys):
    assert run(out, ["hangs", "sound"], "--minutes", "0.1") == 3
    assert capsys.readouterr().out.splitlines()[-1] == "Not a pass. INCOMPLETE: hangs (cut off), sound (not run)."
    files = archived(out)
    assert [row["shape"] for row in json.loads(files["report.json"])["hangs"]["result"]["rows"]] == ["Nemotron-H-8B"]
    assert "not reached: shape: second" in files["report.md"] and "50%" in files["hangs.svg"]
    assert "wait_in_the_stage" in files["hangs.stderr.txt"] and "in_the_child" in files["hangs.stderr.txt"]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_command_leaves_an_archive_that_is_no_pass(out, sent):
    program = (
        "import sys; from bench import gpu;"
        "gpu.STAGES |= {name: gpu.Stage(f'planted_stages:{name}', 60) for name in ('sound', 'hangs', 'empty')};"
        "status = gpu.main(); assert 'torch' not in sys.modules; sys.exit(status)"
    )
    flags = ["--rehearse", "--out", out, "--stages", "sound", "hangs", "empty"]
    environment = os.environ | {"TMPDIR": str(out.parent)}
    with subprocess.Popen([sys.executable, "-c", program, *flags], cwd=ROOT, env=environment) as command:
        while command.poll() is None and not ((out / "pid").exists() and (out / "pid").read_text()):
            time.sleep(0.02)
        command.send_signal(sent)
    if sent == signal.SIGKILL:
        os.killpg(int((out / "pid").read_text()), signal.SIGKILL)
    assert command.returncode == (3 if sent == signal.SIGTERM else -sent)
    assert "Not a pass. INCOMPLETE: toy-hangs (cut off), toy-empty (not run)." in archived(out)["report.md"]
    assert "toy-sound.jsonl" in archived(out)


def test_toys_are_named_everywhere_and_replace_no_measurement(out, capsys):
    run(out, ["sound"])
    real = archived(out)
    capsys.readouterr()
    assert run(out, ["sound"], "--rehearse") == 0
    files, printed = archived(out), capsys.readouterr().out
    new = {name: text for name, text in files.items() if name not in real}
    assert all(name.startswith("toy-sound.") for name in new) and files["sound.jsonl"] == real["sound.jsonl"]
    for text in (printed, new["toy-sound.jsonl"], new["toy-sound.svg"], files["report.md"].partition("## toy-")[2]):
        assert text.count("Nemotron-H-8B") == text.count("toy Nemotron-H-8B") > 0
    row = json.loads(new["toy-sound.jsonl"])
    assert row["size"] == row["ops"][0]["size"] == "toy" and "Missed" not in printed
    assert list(json.loads(files["report.json"])) == ["sound", "toy-sound"]


def test_a_static_check_keeps_its_names_in_a_rehearsal(out):
    assert run(out, ["sound"], "--rehearse", static=True) == 0
    assert "toy" not in archived(out)["sound.jsonl"] + archived(out)["report.md"]


def test_a_cold_stage_gets_caches_of_its_own(out, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(out))
    for empty in (False, True):
        run(out, ["caches"], empty_caches=empty)
        assert (json.loads(archived(out)["caches.jsonl"])["cache"] != str(out)) == empty


def test_a_long_log_keeps_both_ends(out, monkeypatch):
    monkeypatch.setattr(report, "LOG_BYTES", 6)
    run(out, ["sound"])
    log = archived(out)["sound.stdout.txt"]
    assert log.startswith("on \n[The middle") and log.endswith("]\nut\n")


def test_the_default_plan_and_its_slots():
    options = gpu.parse([])
    stages = gpu.chosen_stages(options)
    assert options.out.name == "results"
    assert list(stages) == ["graph", "tests", "decode-nemotron", "decode-llama", "stock-compiled"]
    assert gpu.slot_ends([stage.seconds for stage in stages.values()], 60 * options.minutes) == [60, 240, 400, 480, 570]
    assert gpu.slot_ends([10, 30], 80) == [20, 80] and gpu.slot_ends([10, 30, 5], 20) == [10, 20, 20]
    assert gpu.chosen_stages(gpu.parse(["--stages", "all"])) == gpu.STAGES
    assert gpu.chosen_stages(gpu.parse(["--rehearse"])) == gpu.STAGES | gpu.CHECKS


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--minutes", "0"], "positive"), (["--shapes", "Llama"], "unknown shapes"), (["--out", __file__], "is a file")],
)
def test_bad_flags(flags, words, capsys):
    with pytest.raises(SystemExit):
        gpu.parse(flags)
    assert words in capsys.readouterr().err


def test_pytests_outcomes_are_counted(tmp_path, monkeypatch):
    pytest.importorskip("xdist")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_tool.py").write_text("import a_tool_that_is_missing")
    (tmp_path / "test_some.py").write_text(
        "import pytest\npytestmark = pytest.mark.gpu\ndef test_good(): pass\n"
        "def test_bad(): raise ValueError('planted')\ndef test_skipped(): pytest.skip()"
    )
    monkeypatch.setattr(gpu_tests, "MOST_PROCESSES", 1)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    setting = setting_in(tmp_path)
    (row,) = gpu_tests.run(setting, ["-p", "xdist.plugin", "-c", str(tmp_path / "pytest.ini"), str(tmp_path)])
    assert [row[key] for key in ("collected", "passed", "failed", "skipped", "unfinished")] == [3, 1, 1, 1, 0]
    assert row["faults"] == "1 failed"
    assert row["note"] == "missing tool: a_tool_that_is_missing, for test_tool.py; 1 skipped"
    assert "ValueError: planted" in setting.records.text("tracebacks.txt")


WITH_ONE_GPU = """
import json, sys
from unittest import mock
import pytest, torch
from bench.stages import gpu_tests

def one_gpu():
    return mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1)

class Plugin:
    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self):
        with one_gpu():
            return (yield)

    def pytest_collection_finish(self, session):
        with open(sys.argv[1], "w") as file:
            json.dump({item.nodeid: [mark.name for mark in item.iter_markers()] for item in session.items}, file)

with one_gpu():
    selection = gpu_tests.selection()
sys.exit(pytest.main([*selection, "--collect-only", "-qq", "-p", "no:cacheprovider"], [Plugin()]))
"""


def test_with_one_gpu_the_tests_stage_skips_nothing_and_covers_the_widths_of_its_models(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-c", WITH_ONE_GPU, tmp_path / "marks.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    marks = json.loads((tmp_path / "marks.json").read_text())
    assert not [test for test, names in marks.items() if {"skip", "skipif"} & set(names)]
    names = {test.partition("::")[2] for test in marks}
    inputs = ["4096-1", "8192-8", "4096-0", "21504-0", "2048-1", "2048-0", "8192-0"]
    assert names >= {
        *(f"test_linear_widths[triton-cuda-{rows}-plain-{each}-False]" for rows in (1, 3, 17) for each in inputs),
        *(f"test_attention_heads[triton-cuda-1-{each}]" for each in ("4-128-0", "4-64-32")),
        "test_ssm_heads[triton-cuda-1-64-128]",
        "test_conv_channels[triton-cuda-1-10240-4]",
        "test_norm_widths[triton-cuda-8192-8-False]",
        "test_every_family_in_one_graph[cuda-nemotron_h]",
    }


def test_unfinished_tests_and_missing_tools_are_no_pass(tmp_path, monkeypatch):
    events = [{"event": "collected", "count": 2}, {"event": "passed", "test": "a"}]
    assert gpu_tests.judge(events, None, False, True)["note"] == "1 unfinished"
    assert "xdist" in gpu_tests.judge(events, 0, True, False)["note"]
    assert gpu_tests.judge([], 4, False, True)["faults"] == "pytest exited with status 4"
    ours = {"event": "broken file", "test": "b.py", "missing": "fastdecode.gone"}
    assert gpu_tests.judge([*events, ours], 1, True, True)["faults"] == "could not collect b.py"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert list(gpu_tests.run(setting_in(tmp_path))) == [{"note": "missing tool: pytest"}]


def test_a_step_without_a_proved_graph_is_a_fault_on_a_gpu():
    def faults(method="torch.compile", proved=True):
        steps = [SimpleNamespace(method=method, graph=proved)]
        return verdicts.step_faults(SimpleNamespace(backend="triton", steps=steps, picks={}), "torch.compile", True)

    assert faults() == []
    assert faults(proved=False) == ["no replay of a CUDA graph was proved"]
    assert faults("torch.cuda.graph") == ["a step was not captured by torch.compile"]


def test_a_wrong_token_falls_short_of_stocks_choice(tmp_path):
    model = setting_in(tmp_path, toy=True).model("Llama-3.2-1B")
    text = model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, do_sample=False)
    assert verdicts.shortfall(model, text, 3) <= verdicts.SHORTFALL_LIMIT
    text[0, -1] ^= 1
    assert verdicts.shortfall(model, text, 3) > verdicts.SHORTFALL_LIMIT


def test_the_target_is_a_share_of_the_nominal_bandwidth(tmp_path):
    known = headline.shares(setting_in(tmp_path), headline.LLAMA, 2512.5, 3000.0, "NVIDIA H100 80GB HBM3")
    assert (known["% of nominal"], known["met"], known["target"]) == (75, False, "78% of the nominal 3.35 TB/s")
    unknown = headline.shares(setting_in(tmp_path), headline.LLAMA, 2512.5, 3000.0, "another card")
    assert unknown["% of nominal"] is None and unknown["met"] and "measured" in unknown["target"]
