"""What `patch` attaches to one model: its options, and an engine that follows the model as it changes."""

import threading
from dataclasses import asdict
from typing import Any

from torch import nn

from fastdecode import families
from fastdecode.engine.compiled import Programs
from fastdecode.engine.engine import Engine, Options
from fastdecode.engine.report import Report
from fastdecode.errors import Obstacle, Unsupported
from fastdecode.families.hooks import has_hooks
from fastdecode.quantization.tensor import PackedTensor

ATTRIBUTE = "_fastdecode"
PICKLE_FORMAT = 1
_TORCHS = frozenset(vars(nn.Module()))


def _fingerprint(model: Any) -> tuple[list[object], list[object]]:
    """A quick summary that changes whenever reading the model again could give another decoder.

    The second list keeps the objects alive whose ids are in the first, so that no id can be reused.
    """
    objects: list[object] = [*vars(model.config).values()]
    marks: list[object] = [
        len(nn.modules.module._global_forward_hooks),
        len(nn.modules.module._global_forward_pre_hooks),
    ]
    modules = list(model._modules.values())
    for module in modules:
        if module is None:
            continue
        own = module.__dict__
        modules += own["_modules"].values()
        objects += own.values()
        marks += (type(module), *own["_forward_hooks"], None, *own["_forward_pre_hooks"])
        if "base_layer" in own["_modules"]:  # PEFT switches, scales and merges its adapters in place
            marks += (repr(value) for name, value in own.items() if type(value) in (list, dict) and name not in _TORCHS)
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if isinstance(tensor, PackedTensor):
                marks += (tensor.codes.data_ptr(), tensor.scales.data_ptr(), tensor.dtype)
            elif type(tensor) is nn.Parameter or (tensor is not None and not hasattr(tensor, "__tensor_flatten__")):
                marks += (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            else:
                objects.append(tensor)
    objects += modules
    return [*marks, *map(id, objects)], objects


class Runtime:
    """It holds no reference to the model itself, so dropping the model frees the caches at once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.report = Report(options.strict)
        self.programs = Programs()
        self._lock = threading.RLock()
        self.release()

    def __getstate__(self) -> dict[str, Any]:
        return {"format": PICKLE_FORMAT, "options": asdict(self.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Runtime.__init__(self, Options(**state["options"]))

    def release(self) -> None:
        """Let go of the weights' memory, the idle states and their captured steps."""
        self._engine: Engine | None = None
        self._seen: tuple[list[object], list[object]] = ([], [])

    def clear_prefixes(self) -> None:
        if self._engine:
            self._engine.prefixes.clear()

    def engine(self, model: Any) -> Engine:
        """The engine for `model` as it is now. Raises `Obstacle` if there can be none."""
        with self._lock:
            seen = _fingerprint(model)
            if self._engine and seen[0] == self._seen[0]:
                return self._engine
            try:
                decoder = families.read(model)
            except (Unsupported, Obstacle) as error:
                self.release()
                raise Obstacle(str(error)) from error
            hooked = any(has_hooks(part) for module in decoder.foreign_modules() for part in module.modules())
            engine = self._engine
            if not engine or engine.hooked != hooked or engine.decoder.signature(True) != decoder.signature(True):
                self._engine = engine = None  # free the old states before making new ones
                engine = Engine(decoder, self.options, self.report, self.programs, hooked)
            engine.prefixes.clear()  # what changed may lie inside a module that we only call
            self._engine, self._seen = engine, seen
            return engine


def inner_model(model: Any) -> Any:
    """The transformers model inside a PEFT wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def runtime_of(model: Any) -> Runtime:
    """A model built from a patched model's class has no runtime yet, and gets the default options."""
    return vars(model).get(ATTRIBUTE) or vars(model).setdefault(ATTRIBUTE, Runtime(Options()))
