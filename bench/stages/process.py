"""Runs a stage in a process of its own, keeps its output, and stops it at its deadline."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.stages.records import ROOT
from bench.stages.setting import Setting

CUT_OFF = "cut off"
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FASTDECODE_CACHE_DIR")
STOP_SECONDS = 3.0  # the most that stopping a stage takes


@dataclass(frozen=True)
class Stage:
    function: str  # as "module:name"
    seconds: float  # its slot on a card
    interpreted: bool = False  # a rehearsal runs its kernels in Triton's interpreter
    empty_caches: bool = False
    static: bool = False  # it checks published shapes without running them, so a rehearsal makes no toy of it


def _environment(stage: Stage, setting: Setting, scratch: str) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment |= dict.fromkeys(("HF_HUB_OFFLINE", "PYTHONUNBUFFERED", "PYTHONFAULTHANDLER"), "1")
    if setting.toy and stage.interpreted:
        # Without vector code, Inductor probes no instruction set and compiles far smaller headers.
        environment |= {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    if stage.empty_caches:
        environment |= {name: f"{scratch}/{name}" for name in CACHES}
    return environment


def _members(group: int) -> list[int]:
    members = {group}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getpgid(int(entry.name)) == group:
                members.add(int(entry.name))
    return sorted(members)


def _dump_stacks(group: int) -> None:
    """On SIGABRT, faulthandler writes each thread's stack to stderr. One process at a time keeps the lines apart."""
    members = _members(group)
    for member in members:
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGABRT)
        time.sleep(min(0.5, STOP_SECONDS / 2 / len(members)))


def _stop(worker: subprocess.Popen[bytes]) -> None:
    """End whatever the stage started too, so that the next stage is alone on the card."""
    if worker.poll() is None:
        _dump_stacks(worker.pid)
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver can't be killed
        worker.wait(STOP_SECONDS / 2)


def run_apart(stage: Stage, setting: Setting) -> str:
    """Returns what stopped the stage before its end, or "" if nothing did."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        setting.records.path("stdout.txt").open("ab") as stdout,
        setting.records.path("stderr.txt").open("ab") as stderr,
    ):
        order = Path(scratch, "order.pickle")
        order.write_bytes(pickle.dumps((stage, setting)))
        worker = subprocess.Popen(
            [sys.executable, "-m", "bench.stages.worker", order],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            cwd=ROOT,
            env=_environment(stage, setting, scratch),
            start_new_session=True,
        )
        try:
            status = worker.wait(setting.seconds_left())
        except subprocess.TimeoutExpired:
            return CUT_OFF
        finally:
            _stop(worker)
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else ""
