"""Checks kernels before their first use, and captures each step as a tape or as a graph that passes a self-check."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastdecode.blocks.base import NO_RECORDS, Pass, Records
from fastdecode.blocks.decoder import Decoder, mapped
from fastdecode.blocks.moe import Router
from fastdecode.cache.store import Layers, Store
from fastdecode.engine.batch import Batch
from fastdecode.engine.consensus import Consensus
from fastdecode.engine.graphs import relay, selfcheck
from fastdecode.engine.graphs.capture import RECORDING, Capture, Eager, Taped
from fastdecode.engine.graphs.compiled import Programs, mark_static
from fastdecode.engine.graphs.kernelcheck import check_kernels
from fastdecode.engine.graphs.pools import GraphPools
from fastdecode.engine.graphs.shape import Shape
from fastdecode.engine.report import Report
from fastdecode.errors import Obstacle
from fastdecode.ops.modes import plain_modes
from fastdecode.ops.registry import choose_backend, fastest_backend, triton_kernels, why_unavailable
from fastdecode.parallel.link import Group, RanksError


class Kind(NamedTuple):
    """The key of a captured step, among those of one store."""

    size: int
    width: int = 1
    sampled: bool = False
    logprobs: bool = False
    prefills: bool = False
    records: Records = NO_RECORDS
    replays: bool = False  # it uses the store's logs

    @property
    def verifies(self) -> bool:
        return self.width > 1 and not self.prefills

    def shape(self, store: Store) -> Shape:
        shape = Shape(
            self.size,
            self.width,
            replays=self.replays,
            page_size=store.page_size,
            logprobs=self.logprobs,
            scores=self.records.scores,
        )
        shape = replace(shape, dtypes=store.layout.dtypes)
        if self.verifies:
            return replace(shape, logits=self.width, verifies=True)
        return replace(shape, capacity=store.capacity)


@dataclass(frozen=True)
class CapturedStep:
    """A plain step or a prefill has one function and capture. A verifying step has its commit after that, and
    any draft head before it.
    """

    batch: Batch
    functions: Sequence[Capture]  # eager
    captures: Sequence[Capture]

    @property
    def run(self) -> Capture:
        """The pass through the model's layers."""
        return self.captures[-2:][0]

    @property
    def draft(self) -> Capture | None:
        return self.captures[0] if len(self.captures) == 3 else None


@dataclass
class Captured:
    """What belongs to one store, for as long as its tensors stay where they are."""

    layers: Layers
    addresses: list[int]
    key_bias: Tensor | None
    batches: dict[Kind, Batch] = field(default_factory=dict)  # a greedy and a sampled step share theirs
    steps: dict[Kind, CapturedStep] = field(default_factory=dict)
    pools: GraphPools = field(default_factory=GraphPools)  # of its opaque steps


def _addresses(store: Store) -> list[int]:
    return [tensor.data_ptr() for layer in store.layers for tensor in layer.values()]


class Capturer:
    def __init__(self, decoder: Decoder, backend: str, compiles: bool, report: Report, programs: Programs) -> None:
        self.compiles = compiles
        self.has_foreign_modules = bool(decoder.foreign_modules())
        self.stores: weakref.WeakKeyDictionary[Store, Captured] = weakref.WeakKeyDictionary()
        self._decoder, self._device, self._report, self._programs = decoder, decoder.device, report, programs
        self._has_experts = any(isinstance(part, Router) for part in decoder.parts())
        self.consensus, self._is_new = Consensus(decoder.group()), True
        self._lock = threading.RLock()
        self._failed: set[str] = set()  # the kinds of capture that are not tried again
        self._checked: set[tuple[object, ...]] = set()
        self.context = decoder.on(choose_backend(backend, self._device))
        interpreted = self.context.backend == "triton" and self._device.type == "cpu"
        if interpreted and decoder.dtype == torch.bfloat16 and not triton_kernels("common").INTERPRETER_HAS_BF16:
            raise Obstacle("Triton's interpreter computes bfloat16 wrongly: use float32 with it")
        if backend == "auto" and self.context.backend == "reference":
            cause = why_unavailable(fastest_backend(self._device), self._device)
            report.warn(f"using the slow reference ops, because {cause}")

    def checked(self, shape: Shape) -> Pass:
        """How to run a pass of this shape. Once any kernel has failed its check, that is on the reference ops."""
        wanted = self.context.backend == "triton" and (self.compiles or self._device.type == "cuda")
        if not wanted or shape.kind(self._has_experts) in self._checked:
            return self.context
        with self._lock:
            try:
                for stage in self._decoder.stages or [self._decoder]:
                    with plain_modes(stage.device):
                        check_kernels(stage, self.context, shape, self._report)
                self._checked.add(shape.kind(self._has_experts))
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self._use_reference_ops("the Triton kernels failed their check", error)
            return self.context

    def _use_reference_ops(self, cause: str, error: Exception | None = None) -> None:
        self._report.fall_back(cause, "the reference ops", error)
        self.context = replace(self.context, backend="reference")
        self.stores.clear()

    def agree(self, store: Store, doing: str, details: object) -> None:
        """Wait until all ranks are ready for this pass, and give them the same capacity, ops and tuning."""
        slow = self.context.backend == "reference"
        numbers = self.consensus.most(doing, [store.capacity, slow, self._is_new], details=(details, store.slots))
        if numbers[0] > store.capacity:
            store.grow(numbers[0])
        if numbers[1] and not slow:
            self._use_reference_ops("another rank uses the reference ops")
        if numbers[2] and self.consensus.share_tuning(self._device):
            self.stores.clear()
        self._is_new = False

    def _of(self, store: Store) -> Captured:
        """The store's captures. They are dropped if it has grown, or if a user has moved its tensors."""
        found = self.stores.get(store)
        if not found or found.layers is not store.layers or (store.shown and found.addresses != _addresses(store)):
            found = Captured(store.layers, _addresses(store), self._decoder.key_bias(store.capacity))
            self.stores[store] = found
        return found

    def key_bias(self, store: Store) -> Tensor | None:
        return self._of(store).key_bias

    def batch(self, store: Store, kind: Kind) -> Batch:
        batches, key = self._of(store).batches, kind._replace(sampled=False)
        if key not in batches:
            hidden = self._decoder.width * kind.prefills
            cursors = store.logs.cursors if store.logs and kind.replays else None
            batch = Batch(store, kind.size, kind.width, kind.logprobs, hidden, kind.records, cursors=cursors)
            batches[key] = batch.prepare(self._decoder, store)
        return batches[key]

    def smallest_prefill(self, store: Store, rows: int, width: int) -> CapturedStep | None:
        """The smallest captured prefill that has room for these rows and tokens."""
        steps = self._of(store).steps
        fitting = [kind for kind in steps if kind.prefills and kind.size >= rows and kind.width >= width]
        return steps[min(fitting, key=lambda kind: kind.size * kind.width)] if fitting else None

    def tune(self, store: Store, kind: Kind, decode: Callable[..., None]) -> None:
        """Find the fastest launches for a plain step. Whatever was captured with others is captured again."""
        context = self.checked(kind.shape(store))
        batch = self.batch(store, kind)
        if not self.consensus.all("tunes", context.backend == "triton" and self.compiles):
            return
        # Tuning takes each rank its own time, so none may wait for another.
        alone = mapped(self._decoder, Group, lambda group: replace(group, name="")) if self.consensus else self._decoder
        step = partial(decode, alone, store.layers, batch, batch.placed(context, self.key_bias(store)), sampled=False)
        with self._lock, RECORDING, self._report.timing("tuning"), triton_kernels("tuning").enabled() as tuning:
            selfcheck.outcome(self._decoder, store, batch, [step])
        if self.consensus.share_tuning(self._device) or tuning.tuned:
            self._checked.clear()
            self._of(store).steps.clear()

    def step(self, store: Store, kind: Kind, code: Sequence[Callable[..., None]]) -> CapturedStep:
        """The store's step of this kind. Its functions, `code`, are captured on first use."""
        steps = self._of(store).steps
        # Checking a graph runs its collectives, so the ranks capture together.
        if self.consensus.all("looks for a captured step", kind in steps) if self.compiles else kind in steps:
            return steps[kind]
        steps.pop(kind, None)
        context, batch = self.checked(kind.shape(store)), self.batch(store, kind)
        context = batch.placed(context, self.key_bias(store))
        if self.compiles:
            self.consensus.most("has checked its kernels", [])
        functions = [
            relay.bind(function, self._decoder, store.layers, batch, context, kind.sampled) for function in code
        ]
        with self._lock, RECORDING if self.compiles else nullcontext(), self._report.timing("capturing"):
            captures = self._as_graphs(store, batch, functions, kind) if self.compiles else None
            method = Taped if context.backend == "native" else Eager
            captures = captures or [relay.capture(each, method) for each in functions]
            self._report.captures += 1
        return self._of(store).steps.setdefault(kind, CapturedStep(batch, [*map(relay.capture, functions)], captures))

    def _compile(self, store: Store, function: "partial[None]") -> Capture:
        """Compile a step as one opaque op. A step that calls modules is traced, or their Python would be frozen."""
        stage, layers, batch, context, sampled = function.args
        if not self.has_foreign_modules:
            step: Callable[[], None] = function
            if context.backend == "triton":
                step = triton_kernels("launch").constant_weights()(function)
            return self._programs.opaque(step, self._of(store).pools[stage.device])
        state = [tensor for layer in layers for tensor in layer.values()]
        key_bias = [] if context.key_bias is None else [context.key_bias]
        mark_static([*stage.weights(), *state, *batch.tensors(), *key_bias])
        sizes = (
            *(tensor.shape for tensor in state),
            store.capacity,
            batch.tokens.shape,
            batch.logprobs is None,
            batch.cursors is None,
        )
        shapes = (stage.signature(addresses=False), sizes, context.backend, sampled, batch.records, store.layout.dtypes)
        return self._programs.traced(function, shapes, stage.device)

    def _as_graphs(
        self, store: Store, batch: Batch, functions: Sequence[list["partial[None]"]], kind: Kind
    ) -> list[Capture] | None:
        what = (
            "a prefill's capture" if kind.prefills else "the verifying step's capture" if kind.verifies else "capture"
        )
        if not self.consensus.all("tries torch.compile", what not in self._failed):
            return None

        def outcome(step: Sequence[Capture]) -> selfcheck.Outcome:
            return selfcheck.outcome(self._decoder, store, batch, [*map(self.consensus.awaited, step)])

        eager = partial(outcome, [*map(relay.capture, functions)])
        expected = eager()
        torch.cuda.empty_cache()  # torch warms a graph up in a private pool, which can't take cached memory
        # Inductor rounds in its own way, and NCCL and the reference ops may sum in another order each time.
        exact = not (self.has_foreign_modules or self.consensus or self.context.backend == "reference")
        failure, instead = None, "the step without it"
        try:
            captures = [relay.capture(each, partial(self._compile, store)) for each in functions]
            if self.has_foreign_modules and self._has_experts:
                expected = selfcheck.with_equal_experts(partial(outcome, captures), eager)
            selfcheck.compare(outcome(captures), expected, 0 if exact else selfcheck.rounding(self._decoder, store))
            selfcheck.prove(captures, self._device)
        except (MemoryError, torch.OutOfMemoryError, RanksError):
            raise
        except Exception as error:
            failure = f"{what} by torch.compile failed"
            self._report.fall_back(failure, instead, error)
        if self.consensus.all("has tried torch.compile", failure is None):
            return captures
        if failure is None:
            self._report.fall_back(f"{what} by torch.compile failed on another rank", instead)
        self._failed.add(what)
        return None
