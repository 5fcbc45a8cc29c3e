"""Runs a module in a process where Triton compiles, which it can't once it has been imported to interpret."""

import json
import os
import subprocess
import sys
from pathlib import Path


def findings_of(module):
    """The JSON on the last line that the module prints."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
