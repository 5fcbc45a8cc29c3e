"""The process that runs one stage. Its argument is a file that holds the stage and its setting."""

import faulthandler
import importlib
import logging
import os
import pickle
import pkgutil
import resource
import sys
from pathlib import Path

from bench.stages.process import STOP_SECONDS


def main() -> None:
    stage, setting = pickle.loads(Path(sys.argv[1]).read_bytes())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a stage that is cut off is aborted, and must not dump gigabytes
    faulthandler.dump_traceback_later(max(0, setting.seconds_left()) + 3 * STOP_SECONDS, exit=True)  # if orphaned
    logger = logging.getLogger("fastdecode")  # the tuner logs why it drops a candidate
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    if os.environ.get("TRITON_INTERPRET") == "1":
        importlib.import_module("tests.rehearsal.interpreter").repair()
    for row in pkgutil.resolve_name(stage.function)(setting):
        setting.records.add(row)


if __name__ == "__main__":
    main()
