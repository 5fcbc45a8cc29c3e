"""What keeps the path of a token short: one writer of rows, one gate, and a plain loop that enters few files."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

import fastdecode
from tests.models import build, pair, prompts

PACKAGE = Path(fastdecode.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}


def files_with(is_wanted):
    return {name for name, path in SOURCES.items() if any(map(is_wanted, ast.walk(ast.parse(path.read_text()))))}


def test_only_the_scheduler_writes_a_rows_length_and_budget():
    def is_field(node):
        of_another_object = isinstance(getattr(node, "value", None), ast.Name) and node.value.id == "self"
        return getattr(node, "attr", None) in ("fed", "budget", "slot", "tokens") and not of_another_object

    def writes(node):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            return is_field(node) or (isinstance(node, ast.Subscript) and is_field(node.value))
        return getattr(node, "attr", None) in ("append", "extend", "pop", "insert", "clear") and is_field(node.value)

    assert files_with(writes) == {"engine/scheduler.py"}


def test_only_the_scheduler_plans_passes_and_only_the_gate_checks_the_entry():
    def calls(name):
        return files_with(lambda node: isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == name)

    assert calls("Plan") == {"engine/scheduler.py"}
    assert calls("check_entry") - {"guard/watch.py"} == calls("falling_back_together") == {"hf/runtime.py"}


@pytest.mark.parametrize("name", ["nemotron_h", "llama"])
def test_a_plain_call_is_a_short_loop_and_enters_few_files(name):
    model, _ = pair(name)
    entered = set()
    for profile in (None, None, lambda frame, *_: entered.add(Path(frame.f_code.co_filename))):
        sys.setprofile(profile)
        try:
            model.generate(**prompts(12), max_new_tokens=8)
        finally:
            sys.setprofile(None)
    ours = sorted(name for name, path in SOURCES.items() if path in entered)
    assert "hf/generation/plain.py" in ours and "hf/generation/lockstep.py" not in ours
    assert len(ours) <= 40, ours
    assert len(SOURCES["hf/generation/plain.py"].read_text().splitlines()) < 60


def test_a_generate_with_a_loop_of_its_own_counts_as_a_fallback():
    model = build("llama")

    class Own(type(model)):
        def generate(self, input_ids, **ignored):
            return torch.cat([input_ids, self(input_ids).logits[:, -1:].argmax(-1)], dim=1)

    model.__class__ = Own
    with pytest.raises(RuntimeError, match="ran a token loop other than transformers' own"):
        fastdecode.patch(model, strict=True).generate(**prompts(4))


def test_a_token_loop_that_generate_did_not_prepare_counts_as_a_fallback():
    model, stock = pair("llama", strict=False)
    ids = prompts(4)["input_ids"]
    config = GenerationConfig(max_length=7, use_cache=False)
    stock._prepare_special_tokens(config)
    arguments = (ids, LogitsProcessorList(), StoppingCriteriaList([MaxLengthCriteria(7)]), config)
    with pytest.warns(UserWarning, match="without generate's preparations"), torch.no_grad():
        assert model._sample(*arguments, use_cache=False).equal(stock.generate(ids, max_length=7))
    assert sum(fastdecode.explain(model).fallbacks.values()) == 1
