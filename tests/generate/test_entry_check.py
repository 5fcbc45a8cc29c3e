"""A watch skips the check of the entry code only while its verdict can't have changed."""

import pytest

from fastdecode.errors import Obstacle
from fastdecode.guard import watch
from tests.models import build

CHANGES = {
    "a hook": lambda model, patch: patch.setitem(model._forward_hooks, 0, print),
    "a pre-hook": lambda model, patch: patch.setitem(model._forward_pre_hooks, 0, print),
    "forward": lambda model, patch: patch.setitem(vars(model), "forward", print),
    "the instance's method": lambda model, patch: patch.setitem(vars(model), "_prefill", print),
    "the class's method": lambda model, patch: patch.setattr(type(model), "_prefill", lambda self: None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_check_that_passed_is_refused_while_it_lasts(change, monkeypatch):
    model = build("llama")
    watcher = watch.Watch(model, [], "own")
    watcher.check_entry(model, calls_forward=False)
    with monkeypatch.context() as patch:
        CHANGES[change](model, patch)
        for _ in range(2):
            with pytest.raises(Obstacle):
                watcher.check_entry(model, calls_forward=False)
    watcher.check_entry(model, calls_forward=False)


def test_each_kind_of_loop_is_checked_once(monkeypatch):
    model = build("llama")
    watcher = watch.Watch(model, [], "own")
    check_entry = watch.check_entry
    checked = []

    def counted(model, calls_forward):
        checked.append(calls_forward)
        return check_entry(model, calls_forward)

    monkeypatch.setattr(watch, "check_entry", counted)
    for calls_forward in (False, True, False, True):
        watcher.check_entry(model, calls_forward)
    assert checked == [False, True]
