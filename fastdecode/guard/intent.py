"""Scans a hook's bytecode for what the fast path can't serve, so that a call falls back before the hook first runs.

A hook that does such things through other functions is caught only while it runs, by the tap.
"""

import dis
from collections.abc import Collection, Iterator
from functools import partial
from types import CodeType
from typing import Any

from torch.utils._pytree import tree_leaves

from fastdecode.errors import Obstacle

_REGISTERS = ("register_forward_hook", "register_forward_pre_hook")
_WEIGHTS = ("data", "weight", "bias")
_SWITCHES = ("set_adapter", "enable_adapters", "disable_adapters", "set_scale", "scale_layer", "unscale_layer")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _instructions(step.argval) if isinstance(step.argval, CodeType) else (step,)


def check_hook(name: str, hook: Any, arguments: Collection[Any], attributes: Collection[str] = ()) -> None:
    """Raise `Obstacle` if a hook on the module `name` uses one of `arguments`, or assigns to one of `attributes`."""
    function = hook.func if isinstance(hook, partial) else hook
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    for step in _instructions(code) if code else ():
        for word in (each for each in tree_leaves(step.argval) if isinstance(each, str)):
            if word in _REGISTERS:
                raise Obstacle(f"a hook on {name} adds hooks, which a pass that has begun can't call")
            if word in _SWITCHES:
                raise Obstacle(f"a hook on {name} uses {word}, which a pass that has begun can't follow")
            if step.opname == "STORE_ATTR" and (word in _WEIGHTS or word in attributes):
                raise Obstacle(f"a hook on {name} assigns to .{word}, which a pass that has begun can't follow")
            if step.opname == "LOAD_CONST" and word in arguments:
                raise Obstacle(f"a hook on {name} uses {word}, which our kernels don't take from stock code")
