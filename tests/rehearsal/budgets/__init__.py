"""Limits on the compiled code of the kernels that decide the speed, for an H100.

Each module has `rows()`, the counts and their faults, and `planted()`, the faults that it finds in a spoilt variant.
"""

import importlib
import pkgutil
from types import ModuleType


def modules() -> dict[str, ModuleType]:
    return {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
