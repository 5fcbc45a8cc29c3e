"""Runs the Python blocks of each page of the manual, in order and in one namespace, and checks its links."""

import importlib.util
import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models import build
from tests.support import smollm2

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# A tiny random model of the same family, with SmolLM2's tokenizer, stands in for each checkpoint that CI lacks.
STAND_INS = {"ibm-granite/granite-4.0-h-350m": "granitemoehybrid", "HuggingFaceTB/SmolLM2-1.7B-Instruct": "llama"}
OPTIONAL = ("trl", "lm_eval")  # a block that needs one of these runs only where it is installed
# What the examples of some pages must print, as regular expressions.
PRINTED = {
    "README.md": "Paris",
    "api.md": "fast calls +1",
    "batching.md": "req_0 +Paris",
    "quantization.md": "Paris",
    "speculation.md": r"acceptance rate.* [1-9]\d* tokens reused",
}


def read(page):
    return page.read_text(encoding="utf-8")


def python_blocks(page):
    """Each block has blank lines put before it, so that a traceback gives the page's own line numbers."""
    text = read(page)
    found = re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def downloads(page):
    return any("from_pretrained" in block for block in python_blocks(page))


def use_stand_ins(monkeypatch):
    real, load_model, load_tokenizer = smollm2(), AutoModelForCausalLM.from_pretrained, AutoTokenizer.from_pretrained

    def model(name, **options):
        if Path(name).is_dir():
            return load_model(name, **options)
        assert name == real or name in STAND_INS, f"CI can't download {name}: add it to STAND_INS"
        return load_model(real) if name == real else build(STAND_INS[name], vocab_size=len(load_tokenizer(real)))

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", model)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda name: load_tokenizer(real))


@pytest.mark.filterwarnings("error:fastdecode")  # an example must not fall back
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.download] if downloads(page) else [])
        for page in PAGES
        if python_blocks(page)
    ],
)
def test_the_examples_run(page, monkeypatch, capsys):
    monkeypatch.setattr("fastdecode.families.REGISTERED", {})
    if downloads(page):
        use_stand_ins(monkeypatch)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        if all(importlib.util.find_spec(name) for name in OPTIONAL if f"from {name}" in block):
            exec(compile(block, str(page), "exec"), namespace)
    if page.name in PRINTED:
        assert re.search(PRINTED[page.name], capsys.readouterr().out, re.DOTALL)


def test_no_python_block_is_missed():
    for page in PAGES:
        assert len(re.findall(r"``` *py", read(page))) == len(python_blocks(page)), page.name


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_source_paths_exist():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
        for path in re.findall(r"`(\w+/[\w/]+\.(?:py|cpp|h|json))`", read(page)):
            if not (ROOT / path).exists() and not (ROOT / "fastdecode" / path).exists():
                broken.append(f"{page.name}: {path}")
    assert not broken
