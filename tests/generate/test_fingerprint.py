"""A fingerprint's shortcut through the versions of dicts notices what a full comparison does."""

from collections import OrderedDict

import pytest

from fastdecode.guard import fingerprint
from fastdecode.guard.fingerprint import Fingerprint


@pytest.fixture(autouse=True, params=["versions", "no versions"])
def with_and_without_versions(request, monkeypatch):
    if request.param == "no versions":
        monkeypatch.setattr(fingerprint, "dict_version", None)


EDITS = {
    "set": lambda table: table.__setitem__("a", 3),
    "add": lambda table: table.setdefault("c", 3),
    "update": lambda table: table.update({"c": 3}),
    "pop": lambda table: table.pop("a"),
    "clear": lambda table: table.clear(),
    "reorder": lambda table: table.move_to_end("a") if type(table) is OrderedDict else table.update(a=table.pop("a")),
}


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_every_edit_of_a_dict_shows_for_as_long_as_it_lasts(kind):
    for name, edit in EDITS.items():
        table = kind(a=1, b=2)
        seen = Fingerprint([table])
        assert not seen.changed()
        edit(table)
        assert seen.changed() and seen.changed(), name
        table.clear()
        table.update(kind(a=1, b=2))
        assert not seen.changed(), name


@pytest.mark.parametrize("kind", [dict, OrderedDict, list, set])
def test_an_empty_container_that_is_filled_shows(kind):
    seen = Fingerprint([container := kind()])
    (container.extend if kind is list else container.update)({"a": 1})
    assert seen.changed()
    container.clear()
    assert not seen.changed()


def test_an_attribute_shows_once_the_interpreter_has_specialised_the_write():
    class Holder:
        def hold(self, value):
            self.value = value

    holder = Holder()
    holder.hold(0)
    seen = Fingerprint([holder, vars(holder)])
    for value in [0, 0, 1] * 200:
        holder.hold(value)
        assert seen.changed() == bool(value)
    holder.hold(0)
    assert not seen.changed()
    del holder.value
    assert seen.changed()


def test_an_equal_copy_is_no_change_until_it_is_edited():
    table = {"inner": {"a": 1}}
    seen = Fingerprint([table, table["inner"]])
    table["inner"] = {"a": 1}
    assert not seen.changed()
    table["inner"]["a"] = 2
    assert seen.changed()


def test_an_item_that_moves_to_another_list_shows():
    first, second = [1, 2], [3]
    seen = Fingerprint([first, {"a": 0}, second])
    second.insert(0, first.pop())
    assert seen.changed()
