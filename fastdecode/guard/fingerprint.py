"""Remembers what some Python objects hold, so that a change to any of them is detected in microseconds."""

import gc
import operator
import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

Lookup = tuple[dict[str, Any], str]

# A number that changes with each write to a dict. It rests on CPython's internals, so later Pythons do without it.
dict_version: Any = getattr(torch._C._dynamo.guards, "dict_version", None) if sys.version_info < (3, 14) else None
_END = (object(),)  # separates the containers' items, so that moving one into the next container is a change


def class_parts(cls: type) -> list[object]:
    """`cls` and its bases, each with the dict behind its read-only `vars`."""
    return [part for each in cls.__mro__[:-1] for part in (each, *gc.get_referents(vars(each)))]


class Fingerprint:
    """Records the objects that `containers` refer to directly, and `lookups`: single keys of large dicts.

    Most containers are empty or plain dicts. Their contents are compared only once they have been written to.
    """

    def __init__(self, containers: Iterable[object], lookups: Iterable[Lookup] = ()) -> None:
        self.containers = tuple({id(each): each for each in containers}.values())
        self.lookups = list({(id(space), key): (space, key) for space, key in lookups}.values())
        self._spaces = [space for space, _ in self.lookups]
        self._keys = [key for _, key in self.lookups]
        self._empty: list[object] = []
        self._dicts: list[object] = []
        others: list[object] = []
        for each in self.containers:
            if type(each) in (dict, OrderedDict, list, set) and not each:
                self._empty.append(each)
            elif type(each) is dict and dict_version:  # an OrderedDict keeps its version when it is reordered
                self._dicts.append(each)
            else:
                others += (each, _END)
        self._others = tuple(others)
        self._versions = self._read_versions()
        # The garbage collector's traversal is the one way to list many containers without a Python loop.
        self._held = gc.get_referents(*self.containers)
        self._held_by_others = gc.get_referents(*self._others)
        self._looked_up = self._look_up()

    def _read_versions(self) -> "array[int]":
        return array("Q", map(dict_version, self._dicts))

    def _look_up(self) -> list[object]:
        return list(map(dict.get, self._spaces, self._keys))

    def _contents_differ(self) -> bool:
        versions = self._read_versions()
        if versions == self._versions and not any(self._empty):
            return gc.get_referents(*self._others) != self._held_by_others
        held = gc.get_referents(*self.containers)
        if held != self._held:
            return True
        # An equal copy isn't a change, but its version isn't watched, so the full comparison must go on after one.
        if all(map(operator.is_, held, self._held)):
            self._versions = versions
        return False

    def changed(self) -> bool:
        try:
            return self._contents_differ() or self._look_up() != self._looked_up
        except Exception:
            # Lists call `==` only on items that aren't the same object, so an error there means that one was replaced.
            return True
