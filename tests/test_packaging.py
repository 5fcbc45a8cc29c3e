"""Installs the package as a user would, and runs it outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import sys
{prelude}
import fastdecode
from models import assert_matches_oracle, generate, pair, prompts

model, stock = pair("nemotron_h")
assert_matches_oracle(generate(model, prompts(9, 2), output_logits=True), stock, prompts(9, 2)["attention_mask"])
print(fastdecode.__file__, fastdecode.explain(model))
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def main_job(site, folder, prelude=""):
    shutil.copy(ROOT / "tests" / "models.py", folder)
    return run(sys.executable, "-c", MAIN_JOB.format(prelude=prelude), cwd=folder, PYTHONPATH=str(site))


def install(source, folder, **environment):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", source, cwd=folder, **environment)
    site = folder / "site"
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "fastdecode"}
    assert {path.name for path in (site / "fastdecode/kernels").glob("*.py")} == {
        p.name for p in ROOT.glob("kernels/*.py")
    }
    return site


def test_kernels_is_no_top_level_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_without_triton(tmp_path):
    printed = main_job(ROOT, tmp_path, prelude="sys.modules['triton'] = None")
    assert "triton is not installed" in printed


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist(tmp_path):
    run("git", "clone", ROOT, "checkout", cwd=tmp_path)
    run(sys.executable, "-m", "build", "--outdir", "dist", "checkout", cwd=tmp_path)
    site = install(next((tmp_path / "dist").glob("*.whl")), tmp_path)
    printed = main_job(site, tmp_path)
    assert str(site) in printed and "native (" in printed
    assert "generate" in run(site / "bin" / "fastdecode", "--help", cwd=tmp_path, PYTHONPATH=str(site))


@pytest.mark.slow
def test_a_git_url_without_a_compiler(tmp_path):
    site = install(f"git+{ROOT.as_uri()}", tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    printed = main_job(site, tmp_path)
    assert str(site) in printed and "slow reference ops" in printed and "install a C++ compiler" in printed
