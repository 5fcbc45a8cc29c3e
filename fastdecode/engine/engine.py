"""A decoder at fixed addresses, with its backend, its idle states and their captured steps."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fastdecode.blocks.base import Pass
from fastdecode.blocks.decoder import Decoder
from fastdecode.blocks.moe import Router
from fastdecode.cache.pool import Pool
from fastdecode.cache.state import State
from fastdecode.engine import selfcheck, verify
from fastdecode.engine.capture import RECORDING, Capture, Eager, Graphed, Taped, draw
from fastdecode.engine.compiled import Programs, mark_static
from fastdecode.engine.kernelcheck import Shape, check_kernels
from fastdecode.engine.prefixes import Prefixes
from fastdecode.engine.report import Report
from fastdecode.engine.step import plain_modes, step
from fastdecode.engine.verify import DraftBuffers, Verifier
from fastdecode.ops.registry import choose_backend, fastest_backend, triton_kernels, why_unavailable

Method = Callable[["partial[None]"], Capture]


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    compile: bool | None = None
    max_length: int | None = None
    strict: bool = False
    prefix_cache_bytes: int = 0


class Engine:
    """With `hooked`, a user's hooks watch the foreign modules: those are called eagerly, on the prompt as a whole."""

    def __init__(self, decoder: Decoder, options: Options, report: Report, programs: Programs, hooked: bool) -> None:
        self.decoder = decoder
        self.layout = decoder.layout()
        self.hooked = hooked
        self.has_foreign_modules = bool(decoder.foreign_modules())
        self._has_experts = any(isinstance(part, Router) for part in decoder.parts())
        device = self.layout.device
        self.compiles = (device.type == "cuda" if options.compile is None else options.compile) and not hooked
        self.pool = Pool(self.layout, options.max_length, pads_batches=self.compiles)
        # By the tokens that a step takes in each row, and by whether it samples.
        self.captures: weakref.WeakKeyDictionary[State, dict[tuple[int, bool], Sequence[Capture]]] = (
            weakref.WeakKeyDictionary()
        )
        self._addresses: weakref.WeakKeyDictionary[State, list[int]] = weakref.WeakKeyDictionary()
        self._drafts: weakref.WeakKeyDictionary[State, dict[int, DraftBuffers]] = weakref.WeakKeyDictionary()
        foreign = (tensor for module in decoder.foreign_modules() for tensor in module.parameters())
        watched = [*decoder.weights(), *(tensor for tensor in foreign if type(tensor) is torch.nn.Parameter)]
        self.prefixes = Prefixes(self.layout, options.prefix_cache_bytes, watched)
        self.report = report
        self._programs = programs
        self._lock = threading.RLock()
        self._failed: set[tuple[str, bool]] = set()  # a method, and whether it was for a verifying step
        self._checked: set[tuple[object, ...]] = set()

        backend = choose_backend(options.backend, device)
        if options.backend == "auto" and backend == "reference":
            report.warn(f"using the slow reference ops, because {why_unavailable(fastest_backend(device), device)}")
        self.now = decoder.on(backend)

    def checked(self, shape: Shape) -> Pass:
        """How to run a pass of this shape. Once any kernel has failed its check, that is on the reference ops."""
        wanted = self.now.backend == "triton" and (self.compiles or self.layout.device.type == "cuda")
        if not wanted or shape.kind(self._has_experts) in self._checked:
            return self.now
        with self._lock, plain_modes(self.layout.device):
            try:
                check_kernels(self.decoder, self.now, shape, self.report)
                self._checked.add(shape.kind(self._has_experts))
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self.report.fall_back("the Triton kernels failed their check", "the reference ops", error)
                self.now = replace(self.now, backend="reference")
                self.captures.clear()
            return self.now

    def tune(self, state: State) -> None:
        """Find the fastest launches for the step on `state`. Whatever was captured with others is captured again."""
        now = self.checked(Shape(state.bucket, 1, capacity=state.capacity))
        if now.backend != "triton" or not self.compiles:
            return
        with self._lock, RECORDING, self.report.timing("tuning"):
            with selfcheck.first_row_borrowed(state, 1), triton_kernels("tuning").enabled() as tuning:
                step(self.decoder, state.padded, now, False)
            if tuning.tuned:
                self._checked.clear()
                self.captures.pop(state, None)

    def _captures_of(self, state: State) -> dict[tuple[int, bool], Sequence[Capture]]:
        """Those whose addresses still hold."""
        if state.shown and self._addresses.get(state, addresses := state.addresses()) != addresses:
            self.captures.pop(state, None)
        return self.captures.get(state, {})

    def has_captured(self, state: State, sampled: bool) -> bool:
        return (1, sampled) in self._captures_of(state)

    def step(self, state: State, sampled: bool) -> Tensor:
        """Run `engine.step.step` on `state`, and return logits that the next step overwrites."""
        capture = self.capture(state, sampled)
        if sampled:
            draw(state.buffers.uniform)
        capture()
        return state.buffers.logits

    def capture(self, state: State, sampled: bool) -> Capture:
        if captures := self._captures_of(state).get((1, sampled)):
            return captures[0]
        now = self.checked(Shape(state.bucket, 1, capacity=state.capacity))
        steps = [partial(step, self.decoder, state.padded, now, sampled)]
        return self._capture(state, (1, sampled), steps, lambda run: selfcheck.step_outcome(run[0], state))[0]

    def verifier(self, state: State, width: int, sampled: bool) -> Verifier:
        """The step of `engine.verify`, for `width` tokens a row."""
        buffers, by_width = state.padded, self._drafts.setdefault(state, {})
        if width not in by_width:
            by_width[width] = DraftBuffers.of(state.bucket, width, self.layout.vocabulary, self.layout.device)
        drafts = by_width[width]
        if captures := self._captures_of(state).get((width, sampled)):
            return Verifier(buffers, drafts, *captures)
        arguments = (self.decoder, buffers, drafts, self.checked(Shape(state.bucket, width, width, verifies=True)))
        steps = [partial(verify.trial, *arguments, sampled), partial(verify.commit, *arguments)]

        def outcome(run: Sequence[Capture]) -> selfcheck.Outcome:
            return selfcheck.verifier_outcome(Verifier(buffers, drafts, run[0], run[1]), state)

        return Verifier(buffers, drafts, *self._capture(state, (width, sampled), steps, outcome))

    def _graph_methods(self, state: State, key: tuple[int, bool]) -> dict[str, Method]:
        device = self.layout.device

        def traced(function: "partial[None]") -> Capture:
            drafts = self._drafts.get(state, {}).get(key[0])
            mark_static([*self.decoder.weights(), *state.padded.tensors(), *(drafts.tensors() if drafts else ())])
            shapes = (self.decoder.signature(addresses=False), state.bucket, state.capacity, self.now.backend, key)
            return self._programs.traced(function, shapes, device)

        if self.has_foreign_modules:  # any other graph would freeze their Python
            return {"torch.compile": traced}
        plain: dict[str, Method] = {Graphed.method: Graphed} if device.type == "cuda" else {}
        return {"torch.compile": lambda function: self._programs.opaque(function, device), **plain}

    def _capture(
        self,
        state: State,
        key: tuple[int, bool],
        steps: Sequence["partial[None]"],
        outcome: Callable[[Sequence[Capture]], selfcheck.Outcome],
    ) -> Sequence[Capture]:
        """Capture `steps` by the first method that passes its check."""
        with self._lock, RECORDING if self.compiles else nullcontext(), self.report.timing("capturing"):
            verifies, methods = key[0] > 1, self._graph_methods(state, key) if self.compiles else {}
            remaining = [name for name in methods if (name, verifies) not in self._failed]
            expected = outcome([Eager(each) for each in steps]) if remaining else {}
            for name, instead in zip(remaining, [*remaining[1:], "the step without it"], strict=False):
                try:
                    captures = [methods[name](each) for each in steps]
                    if self.has_foreign_modules and self._has_experts:
                        expected = outcome(captures)  # Inductor's rounding can choose other experts than eager's
                    selfcheck.compare(outcome(captures), expected, self.layout.dtype)
                    selfcheck.prove(captures, self.layout.device)
                    break
                except (MemoryError, torch.OutOfMemoryError):
                    raise
                except Exception as error:
                    what = "the verifying step's capture" if verifies else "capture"
                    self.report.fall_back(f"{what} by {name} failed", instead, error)
                    self._failed.add((name, verifies))
            else:
                captures = [Taped(each) if self.now.backend == "native" else Eager(each) for each in steps]
            self.captures.setdefault(state, {})[key] = captures
            self._addresses[state] = state.addresses()
            self.report.captures += 1
            return captures
