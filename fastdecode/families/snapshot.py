"""Remembers what some Python objects hold, so that a change to any of them is detected in microseconds."""

import gc
from collections.abc import Iterable
from typing import Any

Lookup = tuple[dict[str, Any], str]


def class_parts(cls: type) -> list[object]:
    """`cls` and its bases, each with the dict behind its read-only `vars`."""
    return [part for each in cls.__mro__[:-1] for part in (each, *gc.get_referents(vars(each)))]


class Snapshot:
    """Records the objects that `containers` refer to directly, and `lookups`: single keys of large dicts."""

    def __init__(self, containers: Iterable[object], lookups: Iterable[Lookup] = ()) -> None:
        self.containers = tuple({id(each): each for each in containers}.values())
        self.lookups = list({(id(space), key): (space, key) for space, key in lookups}.values())
        self._spaces = [space for space, _ in self.lookups]
        self._keys = [key for _, key in self.lookups]
        self._held = self._read()

    def _read(self) -> tuple[list[object], list[object]]:
        """The garbage collector's traversal is the one way to list many containers without a Python loop."""
        return gc.get_referents(*self.containers), list(map(dict.get, self._spaces, self._keys))

    def changed(self) -> bool:
        try:
            return self._read() != self._held
        except Exception:
            # Lists call `==` only on items that aren't the same object, so an error there means that one was replaced.
            return True
