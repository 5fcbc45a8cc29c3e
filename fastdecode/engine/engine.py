"""A decoder at fixed addresses, with its backend, its idle states and their captured steps."""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fastdecode.blocks.decoder import Decoder
from fastdecode.cache.pool import Pool
from fastdecode.cache.state import State
from fastdecode.engine import selfcheck
from fastdecode.engine.capture import Graphed, Replay, Taped
from fastdecode.engine.compiled import Programs, compile_step, compile_verifier, skipped_graphs
from fastdecode.engine.prefixes import Prefixes
from fastdecode.engine.report import Report
from fastdecode.engine.step import plain_modes, step
from fastdecode.engine.verify import DraftBuffers, Verifier, plain_verifier, trial
from fastdecode.ops.registry import choose_backend, fastest_backend, triton_kernels, why_unavailable

Captured = TypeVar("Captured")


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    compile: bool | None = None
    max_length: int | None = None
    strict: bool = False
    prefix_cache_bytes: int = 0


@dataclass(frozen=True)
class Capture(Generic[Captured]):
    method: str
    replay: Captured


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
        # By the tokens that a step takes in each row, and by whether it samples.
        self.captures: weakref.WeakKeyDictionary[State, dict[tuple[int, bool], Capture[Any]]] = (
            weakref.WeakKeyDictionary()
        )
        foreign = (tensor for module in decoder.foreign_modules() for tensor in module.parameters())
        watched = [*decoder.weights(), *(tensor for tensor in foreign if type(tensor) is torch.nn.Parameter)]
        self.prefixes = Prefixes(self.layout, options.prefix_cache_bytes, watched)
        self.report = report
        self._programs = programs
        self._lock = threading.RLock()
        self._failed: set[tuple[str, bool]] = set()  # a method, and whether it was for a verifying step
        # A plain graph has no guards, so it would freeze the Python of foreign modules.
        self._may_graph = self.layout.device.type == "cuda" and not self.has_foreign_modules

        device = self.layout.device
        backend = choose_backend(options.backend, device)
        if options.backend == "auto" and backend == "reference":
            report.warn(f"using the slow reference ops, because {why_unavailable(fastest_backend(device), device)}")
        self.compiles = (device.type == "cuda" if options.compile is None else options.compile) and not hooked
        self.now = decoder.on(backend)
        if self.compiles and backend == "triton":
            self._check_kernels()

    def _check_kernels(self) -> None:
        try:
            with plain_modes(self.layout.device):
                selfcheck.check_kernels(self.decoder, self.now)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self.report.fall_back(f"the Triton kernels failed their check ({_first_line(error)})", "the reference ops")
            self.now = replace(self.now, backend="reference")

    def step(self, state: State, sampled: bool) -> Tensor:
        """Run `engine.step.step` on `state`, capturing it first if that is yet to do."""
        capture = self.captures.get(state, {}).get((1, sampled)) or self.capture(state, sampled)
        if sampled:
            state.buffers.uniform.uniform_()
        return capture.replay()

    def capture(self, state: State, sampled: bool) -> Capture[Replay]:
        decoder, now = self.decoder, self.now
        eager = partial(step, decoder, state.buffers, now, sampled)
        graphs: dict[str, Callable[[], Replay]] = {
            "torch.compile": lambda: compile_step(self._programs, decoder, state, now, sampled)
        }
        if self._may_graph:
            graphs["CUDA graph"] = lambda: Graphed(eager)

        def check(replay: Replay, slots: int) -> None:
            selfcheck.check_replay(replay, decoder, state, slots, now, sampled)

        return self._find(state, (1, sampled), eager, graphs, check, lambda taped: Taped(eager) if taped else eager)

    def verifier(self, state: State, width: int, sampled: bool) -> Verifier:
        """The step of `engine.verify`, for `width` tokens a row."""
        if capture := self.captures.get(state, {}).get((width, sampled)):
            return capture.replay
        decoder, now, drafts = self.decoder, self.now, DraftBuffers.of(state.batch, width, self.layout.device)
        arguments = (decoder, state.buffers, drafts, now, sampled)
        graphs = {"torch.compile": lambda: compile_verifier(self._programs, decoder, state, drafts, now, sampled)}
        if self._may_graph:
            graphs["CUDA graph"] = lambda: plain_verifier(*arguments, Graphed)

        def check(verifier: Verifier, slots: int) -> None:
            selfcheck.check_verifier(verifier, decoder, state, slots, now, sampled)

        def plain(taped: bool) -> Verifier:
            return plain_verifier(*arguments, Taped if taped else None)

        return self._find(state, (width, sampled), partial(trial, *arguments), graphs, check, plain).replay

    def _find(
        self,
        state: State,
        key: tuple[int, bool],
        eager: Callable[[], object],
        graphs: Mapping[str, Callable[[], Captured]],
        check: Callable[[Captured, int], None],
        plain: Callable[[bool], Captured],
    ) -> Capture[Captured]:
        """The capture for `key`. A new one is the first of the `graphs` that passes its check, or else plain(taped)."""
        with self._lock:
            captures, taped = self.captures.setdefault(state, {}), self.now.backend == "native"
            if key not in captures:
                graph = self._first_sound(state, key[0] > 1, eager, graphs, check) if self.compiles else None
                captures[key] = graph or Capture("tape" if taped else "eager", plain(taped))
                self.report.captures += 1
            return captures[key]

    def _first_sound(
        self,
        state: State,
        verifies: bool,
        eager: Callable[[], object],
        graphs: Mapping[str, Callable[[], Captured]],
        check: Callable[[Captured, int], None],
    ) -> Capture[Captured] | None:
        remaining = [method for method in graphs if (method, verifies) not in self._failed]
        for index, method in enumerate(remaining):
            try:
                with selfcheck.as_scratch(self.decoder, state) as slots:
                    if self.now.backend == "triton":
                        with triton_kernels("tuning").enabled():
                            eager()
                    skipped = skipped_graphs()
                    captured = graphs[method]()
                    check(captured, slots)
                    if self.layout.device.type == "cuda" and skipped_graphs() > skipped:
                        raise RuntimeError("torch skipped the CUDA graph; TORCH_LOGS=perf_hints shows why")
                return Capture(method, captured)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                instead = f"a plain {remaining[index + 1]}" if remaining[index + 1 :] else "the step without it"
                what = "the verifying step's capture" if verifies else "capture"
                self.report.fall_back(f"{what} by {method} failed ({_first_line(error)})", instead)
                self._failed.add((method, verifies))
        return None
