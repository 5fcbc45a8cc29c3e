"""A decoder at fixed addresses, with its backend, its idle states and their captured steps."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.pool import Pool
from fastdecode.cache.state import State
from fastdecode.engine import selfcheck
from fastdecode.engine.capture import GraphedStep, Replay, TapedStep, eager_step
from fastdecode.engine.compiled import Programs, compile_step, skipped_graphs
from fastdecode.engine.report import Report
from fastdecode.engine.step import plain_modes, step
from fastdecode.ops.registry import choose_backend, fastest_backend, triton_kernels, why_unavailable


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    compile: bool | None = None
    max_length: int | None = None
    strict: bool = False


@dataclass(frozen=True)
class Capture:
    method: str
    replay: Replay


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class Engine:
    """With `hooked`, a user's hooks watch the foreign modules: those are called eagerly, on the prompt as a whole."""

    def __init__(self, decoder: Decoder, options: Options, report: Report, programs: Programs, hooked: bool) -> None:
        self.decoder = decoder
        self.layout = decoder.layout()
        self.hooked = hooked
        self.has_foreign_modules = bool(decoder.foreign_modules())
        self.pool = Pool(self.layout, options.max_length)
        self.captures: weakref.WeakKeyDictionary[State, dict[bool, Capture]] = weakref.WeakKeyDictionary()
        self._report = report
        self._programs = programs
        self._lock = threading.RLock()
        self._failed: set[str] = set()

        device = self.layout.device
        backend = choose_backend(options.backend, device)
        if options.backend == "auto" and backend == "reference":
            report.warn(f"using the slow reference ops, because {why_unavailable(fastest_backend(device), device)}")
        self.compiles = (device.type == "cuda" if options.compile is None else options.compile) and not hooked
        # A CPU computes in fp32 at no cost. Triton's interpreter keeps the model's dtype, as a GPU would.
        self.now = Pass(backend, torch.float32 if device.type == "cpu" and backend != "triton" else self.layout.dtype)
        if self.compiles and backend == "triton":
            self._check_kernels()

    def _check_kernels(self) -> None:
        try:
            with plain_modes(self.layout.device):
                selfcheck.check_kernels(self.decoder, self.now)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self._report.fall_back(f"the Triton kernels failed their check ({_first_line(error)})", "the reference ops")
            self.now = replace(self.now, backend="reference")

    def step(self, state: State, sampled: bool) -> Tensor:
        """Run `engine.step.step` on `state`, capturing it first if that is yet to do."""
        capture = self.captures.get(state, {}).get(sampled) or self.capture(state, sampled)
        if sampled:
            state.buffers.uniform.uniform_()
        return capture.replay()

    def capture(self, state: State, sampled: bool) -> Capture:
        with self._lock:
            captures = self.captures.setdefault(state, {})
            if sampled not in captures:
                captures[sampled] = self._checked_capture(state, sampled) or self._plain_capture(state, sampled)
                self._report.captures += 1
            return captures[sampled]

    def _plain_capture(self, state: State, sampled: bool) -> Capture:
        arguments = (self.decoder, state.buffers, self.now, sampled)
        if self.now.backend == "native":
            return Capture("tape", TapedStep(*arguments))
        return Capture("eager", eager_step(*arguments))

    def _checked_capture(self, state: State, sampled: bool) -> Capture | None:
        """The best graph that can be made and that passes its check, if any."""
        decoder, now, on_gpu = self.decoder, self.now, self.layout.device.type == "cuda"
        methods: dict[str, Callable[[], Replay]] = {}
        if self.compiles:
            methods["torch.compile"] = lambda: compile_step(self._programs, decoder, state, now, sampled)
        if self.compiles and on_gpu and not self.has_foreign_modules:  # unguarded, it would freeze their Python
            methods["CUDA graph"] = lambda: GraphedStep(decoder, state.buffers, now, sampled)
        remaining = [method for method in methods if method not in self._failed]
        for index, method in enumerate(remaining):
            try:
                with selfcheck.as_scratch(decoder, state) as slots:
                    if now.backend == "triton":
                        with triton_kernels("tuning").enabled():
                            step(decoder, state.buffers, now, sampled)
                    skipped = skipped_graphs()
                    replay = methods[method]()
                    selfcheck.check_replay(replay, decoder, state, slots, now, sampled)
                    if on_gpu and skipped_graphs() > skipped:
                        raise RuntimeError("torch skipped the CUDA graph; TORCH_LOGS=perf_hints shows why")
                return Capture(method, replay)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                instead = f"a plain {remaining[index + 1]}" if remaining[index + 1 :] else "the step without it"
                self._report.fall_back(f"capture by {method} failed ({_first_line(error)})", instead)
                self._failed.add(method)
        return None
