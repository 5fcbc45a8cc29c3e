"""A pytest plugin that saves each outcome and traceback as it comes. Pytest's own summary needs the run to end."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest


class Tally:
    def __init__(self, path: Path) -> None:
        self._path = path

    def _add(self, **event: Any) -> None:
        with self._path.open("a") as file:
            print(json.dumps(event), file=file)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._add(event="collected", count=len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._add(event="collected", count=len(ids))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self._add(event="skipped file", test=report.nodeid, text=report.longreprtext)
        elif report.failed:
            missing = re.search(r"^E +ModuleNotFoundError: No module named '([^']+)'", report.longreprtext, re.M)
            self._add(event="broken file", test=report.nodeid, text=report.longreprtext, missing=missing and missing[1])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            outcome = "passed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            self._add(event=outcome, test=report.nodeid, text=report.longreprtext)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tally", type=Path, help="the file that gets a line of JSON for each outcome")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to this process
        config.pluginmanager.register(Tally(config.getoption("--tally")))
