"""The GPU tests, in parallel. The log is the stage's stdout. A rehearsal only collects the tests."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from bench.stages.records import ROOT, Row
from bench.stages.setting import Setting

MOST_PROCESSES = 12
COUNTING_SECONDS = 1.0  # before the deadline, in which the counts so far are saved


def selection() -> list[str]:
    """Pytest's arguments for the GPU tests that can run here. One that was skipped would make the stage incomplete."""
    return ["-m", "gpu and not slow" + (" and not two_gpus" if torch.cuda.device_count() < 2 else "")]


def _command(setting: Setting, arguments: Sequence[str], parallel: bool) -> list[str]:
    command = [
        sys.executable,
        "-m",
        "pytest",
        *selection(),
        "--continue-on-collection-errors",
        "-p",
        "no:cacheprovider",
    ]
    command += ["-p", "bench.stages.tally", f"--tally={setting.records.path('tally.jsonl')}"]
    command += ["--collect-only", "-qq"] if setting.toy else ["-v", "-ra", "--durations=20"]
    if parallel and not setting.toy:
        command += ["-n", str(min(MOST_PROCESSES, os.cpu_count() or 1))]
    return [*command, *arguments]


def _is_missing_tool(module: str | None) -> bool:
    return module is not None and not (ROOT / module.partition(".")[0]).exists()


def judge(events: Sequence[Row], status: int | None, only_collected: bool, parallel: bool) -> Row:
    """The counts. `status` is pytest's, or None if it is still running."""

    def tests(event: str) -> set[str]:
        return {each["test"] for each in events if each["event"] == event}

    collected = max((each["count"] for each in events if each["event"] == "collected"), default=0)
    failed = tests("failed")  # a test can pass, and then fail in its teardown
    passed, skipped = tests("passed") - failed, tests("skipped") - failed
    unfinished = 0 if only_collected else collected - len(passed | failed | skipped)
    missing = {each["test"]: each["missing"] for each in events if _is_missing_tool(each.get("missing"))}
    broken = tests("broken file") - set(missing)
    unexplained = status not in (None, 0) and not (failed or broken or missing)
    faults = {
        f"{len(failed)} failed": failed,
        f"could not collect {', '.join(sorted(broken))}": broken,
        f"pytest exited with status {status}": unexplained,
    }
    notes = {
        "missing tool: pytest-xdist, without which the tests run one at a time": not parallel,
        **{f"missing tool: {module}, for {file}": True for file, module in missing.items()},
        "no test was collected": not collected,
        f"{len(skipped)} skipped": skipped,
        f"{unfinished} unfinished": unfinished,
    }
    counts = {"passed": len(passed), "failed": len(failed), "skipped": len(skipped), "unfinished": unfinished}
    return {
        "collected": collected,
        **({"run": "none, in a rehearsal"} if only_collected else counts),
        "files that skip themselves": ", ".join(sorted(tests("skipped file"))),
        "faults": "; ".join(text for text, applies in faults.items() if applies),
        "note": "; ".join(text for text, applies in notes.items() if applies),
    }


def run(setting: Setting, arguments: Sequence[str] = ()) -> Iterator[Row]:
    if importlib.util.find_spec("pytest") is None:
        yield {"note": "missing tool: pytest"}
        return
    parallel = importlib.util.find_spec("xdist") is not None
    tests = subprocess.Popen(_command(setting, arguments, parallel), cwd=ROOT)
    with suppress(subprocess.TimeoutExpired):
        tests.wait(setting.seconds_left() - COUNTING_SECONDS)
    status, events = tests.poll(), setting.records.read("tally.jsonl")
    for event in events:
        if event["event"] in ("failed", "broken file"):
            setting.records.add_traceback({"test": event["test"]}, event["text"])
    yield judge(events, status, setting.toy, parallel)
    tests.wait()  # the stage is then cut off, with the stacks of the tests that are still running
