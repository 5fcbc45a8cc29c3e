"""transformers' `ContinuousBatchingManager`, with a `Batcher` on its background thread."""

import atexit
import itertools
import logging
import math
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers.generation.continuous_batching import ContinuousBatchingManager

from fastdecode.checkpoints.narrowing import refuse_adapters
from fastdecode.errors import Obstacle
from fastdecode.hf.batching import processors, settings
from fastdecode.hf.batching.batcher import Batcher
from fastdecode.hf.batching.broadcast import Broadcast
from fastdecode.hf.batching.mailbox import Mailbox
from fastdecode.hf.batching.request import Request
from fastdecode.hf.runtime import link_of, runtime_of
from fastdecode.native import library

logger = logging.getLogger("fastdecode")

_FULL_QUEUE_SECONDS = 10  # as in transformers
_started: "weakref.WeakSet[Manager]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Stop the managers at exit, so that Python doesn't shut down in the middle of a step."""
    for manager in list(_started):
        manager.stop(hard_stop=True, timeout=10)


class Manager(ContinuousBatchingManager):
    """It has all of stock's public methods, with their meanings, and uses none of stock's code.

    All ranks of a split model make one and start it. Rank 0's takes the requests and gives the outputs, and the others
    run until it stops.
    """

    def __init__(self, model: Any, config: Any, batching: Any, batcher: Batcher) -> None:
        self.model, self.generation_config, self.continuous_batching_config = model, config, batching
        self.batcher = batcher
        self.warmed_up = False
        self._link = link_of(model)
        self.is_tp_driver = not (self._link and self._link.rank)
        self.num_return_sequences = config.num_return_sequences or 1
        self.background_thread_status = SimpleNamespace(fatal_error=None)
        self.in_use = threading.Lock()  # by a call of `generate_batch`
        self._mailbox = Mailbox()
        self._numbers, self._seeds = itertools.count(), itertools.count()
        self._thread: threading.Thread | None = None
        # The condition guards the rest.
        self._changed = threading.Condition()
        self._inbox: list[Request | str] = []  # new requests and cancelled ids, in their order
        self._stopping: str | None = None  # "soft" finishes the requests first, and "hard" fails them
        self._pausing: list[int] = []  # the threads that hold or await a pause
        self._in_pass = False
        self._may_be_edited = False  # the user has had a chance to change the model since the last pass
        self._keeps_store = False  # after the stop, for the next session

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """Our attention needs no change to the model."""

    def warmup(self) -> None:
        with self._between_passes():
            self._follow_model(may_be_edited=True)
            self.batcher.warm_up()
        self.warmed_up = True

    # Starting and stopping.

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        if self.is_running():
            return
        refuse_adapters(self.model)
        broadcast = Broadcast(self.model, self._link) if self._link else None
        thread = threading.Thread(target=self._run, args=[broadcast], name="fastdecode batching", daemon=True)
        if self._link:
            self._link.reserve(thread)
        self._stopping = None
        self._may_be_edited = True
        self.background_thread_status.fatal_error = None
        self._thread = thread
        self._mailbox.set_open(True)
        _started.add(self)
        library.release_threads()
        self._thread.start()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        if self._thread is None:
            return
        with self._changed:
            if threading.get_ident() in self._pausing:
                raise RuntimeError("fastdecode: can't stop inside a pause, which would wait forever. Leave it first.")
            self._stopping = "hard" if hard_stop else self._stopping or "soft"
            self._keeps_store = keep_for_next_session
            self._changed.notify_all()
        if keep_for_next_session:
            runtime_of(self.model).manager = self
        if block:
            self.join(timeout=timeout)

    def join(self, stop_trigger_time: float = 0.0, timeout: float | None = None) -> None:
        if thread := self._thread:
            try:
                thread.join(timeout)
            except KeyboardInterrupt:
                self.stop(block=False, hard_stop=True)
                raise

    def destroy(self) -> None:
        self.stop()
        self.batcher.release_memory()

    @contextmanager
    def _between_passes(self) -> Iterator[None]:
        if self._link and self.is_running():
            raise RuntimeError(
                "fastdecode: the ranks of a split model would pause at different passes. Stop the manager instead."
            )
        try:
            with self._changed:
                self._pausing.append(threading.get_ident())
                self._changed.wait_for(lambda: not self._in_pass)
            self.batcher.wait_for_device()
            yield
            self.batcher.wait_for_device()  # the block may have used another stream than the background thread's
        finally:
            with self._changed:
                self._pausing.remove(threading.get_ident())
                self._may_be_edited = True
                self._changed.notify_all()

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """In the block no pass runs, so the model may be changed. No request is lost.

        With `release_memory` the store is freed, and the block gets its size. Running requests read their texts again.
        """
        if not self.is_running():
            raise RuntimeError("fastdecode: can't pause a manager that isn't running")
        with self._between_passes():
            yield self.batcher.release_memory() if release_memory else None

    # Requests and results.

    def new_requests(
        self,
        ids: Any,
        request_id: str | None,
        config: Any,
        own: Mapping[str, Any],
        streaming: bool = False,
        record_timestamps: bool = False,
        seed: str | None = None,
        shared: bool = False,
    ) -> list[Request]:
        """A request for each of `num_return_sequences`. As in transformers, the one with the id itself is last."""
        name = f"req_{next(self._numbers)}" if request_id is None else request_id
        names = [*(f"{name}__child#{index}" for index in range((config.num_return_sequences or 1) - 1)), name]
        common = self.continuous_batching_config.seed
        seed = seed or (str(settings.draw_seed()) if common is None else f"{common}:{next(self._seeds)}")
        shared = shared or len(names) > 1
        prompt = ids.tolist() if hasattr(ids, "tolist") else list(ids) if isinstance(ids, list | tuple) else ids
        return [
            Request(each, prompt, config, own, seed, sample, streaming, [] if record_timestamps else None, shared)
            for sample, each in zip(reversed(range(len(names))), names, strict=True)
        ]

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **logit_processor_kwargs: Any,
    ) -> str | None:
        """Returns the request's id, or None if the manager has been stopped or isn't rank 0's.

        The keywords may be `seed`, and whatever `generate` takes for its sampling, processors and stopping criteria.
        """
        own = {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id, **logit_processor_kwargs}
        own = processors.copied(own) if self.num_return_sequences > 1 else own  # the user may change theirs meanwhile
        config = self.generation_config
        return self.submit(self.new_requests(input_ids, request_id, config, own, streaming, record_timestamps))

    def submit(self, requests: list[Request]) -> str | None:
        """Queue `new_requests` together. Returns the last one's id, or None if the manager takes none."""
        if not self.is_tp_driver:
            return None
        with self._changed:
            most = self.continuous_batching_config.max_queue_size or math.inf
            if not self._changed.wait_for(lambda: self._stopping or len(self._inbox) < most, _FULL_QUEUE_SECONDS):
                raise queue.Full(f"fastdecode: {most} requests are waiting, which is max_queue_size")
            if self._stopping:
                logger.warning("fastdecode: the manager has been stopped, so %s is dropped", requests[-1].id)
                return None
            for request in requests:
                self._mailbox.expect(request.id)
            self._inbox += requests
            self._changed.notify_all()
        return requests[-1].id

    def add_requests(
        self,
        inputs: list[list[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **logit_processor_kwargs: Any,
    ) -> list[str | None]:
        own = {"max_new_tokens": max_new_tokens, **logit_processor_kwargs}
        shared = len(inputs) * self.num_return_sequences > 1
        own = processors.copied(own) if shared else own
        names = []
        with self._changed:  # so that they arrive together, and can share their beginnings
            for ids, each in zip(inputs, processors.for_prompts(own, len(inputs)), strict=True):
                arguments = (self.generation_config, each, streaming, record_timestamps)
                names.append(self.submit(self.new_requests(ids, None, *arguments, shared=shared)))
        return names

    def cancel_request(self, request_id: str) -> None:
        """The request, and its further samples, send no more outputs."""
        if not self.is_tp_driver:
            return
        with self._changed:
            for name in (request_id, *(f"{request_id}__child#{n}" for n in range(self.num_return_sequences - 1))):
                self._inbox.append(name)
                self._mailbox.forget(name)
            self._changed.notify_all()

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> Any:
        return self._mailbox.take(request_id, timeout)

    def __iter__(self) -> Iterator[Any]:
        while (output := self.get_result()) is not None:
            yield output

    def request_id_iter(self, request_id: str) -> Iterator[Any]:
        while (output := self._mailbox.take(request_id, None, while_unfinished=True)) is not None:
            yield output
            if output.is_finished():
                return

    def register_result_handler(self, request_id: str, callback: Callable[[Any], object]) -> None:
        self._mailbox.register(request_id, callback)

    # The background thread.

    def _follow_model(self, may_be_edited: bool) -> str | None:
        """Notice changes to the model. If it can't be served any more, fail the requests and return why."""
        try:
            self.batcher.follow_model(may_be_edited)
        except Obstacle as obstacle:
            cause = f"fastdecode: continuous batching can't go on, because {obstacle}"
            self._deliver(self.batcher.fail_all(cause))
            return cause
        return None

    def _has_work(self, awaits_ranks: bool) -> bool:
        """Whether the thread should wake. A soft stop waits while other ranks unpickle a request, or it would spin."""
        pending = len(self.batcher) or self._inbox or (self._stopping and not awaits_ranks)
        return self._stopping == "hard" or bool(pending and not self._pausing)

    def _deliver(self, outputs: list[Any]) -> None:
        """Send the outputs, except those of requests cancelled during the pass, whose ids may be in use again."""
        if not (outputs and self.is_tp_driver):
            return
        with self._changed:
            cancelled = {each for each in self._inbox if isinstance(each, str)}
            self._mailbox.deliver(output for output in outputs if output.request_id not in cancelled)

    def _pass(self, arrived: deque[Request | str], may_be_edited: bool) -> None:
        has_requests = any(isinstance(each, Request) for each in arrived)
        obstacle = self._follow_model(may_be_edited) if has_requests or may_be_edited else None
        while arrived:
            if isinstance(request := arrived[0], str):
                self.batcher.cancel(request)
            elif output := request.failure(obstacle) if obstacle else self.batcher.add(request):
                self._deliver([output])
            arrived.popleft()
        if len(self.batcher):
            self._deliver(self.batcher.step())

    def _run_passes(self, arrived: deque[Request | str], broadcast: Broadcast | None) -> bool:
        """Run until the manager is stopped, and return whether to keep the store. `arrived` has what is left over."""
        while True:
            awaits_ranks = bool(broadcast and broadcast.unadmitted())
            with self._changed:
                self._in_pass = False
                self._changed.notify_all()
                self._changed.wait_for(
                    partial(self._has_work, awaits_ranks), broadcast.idle_seconds if broadcast else None
                )
                arrived += self._inbox
                self._inbox = []
                is_busy = arrived or len(self.batcher) or awaits_ranks
                ends = self._stopping == "hard" or bool(self._stopping and self.is_tp_driver and not is_busy)
                keeps_store = self._keeps_store
                self._in_pass = not ends
                edited, self._may_be_edited = self._may_be_edited, False
                self._changed.notify_all()
            if broadcast:
                ends, keeps_store, failures = broadcast.exchange(arrived, ends, keeps_store)
                self._deliver(failures)
            if ends:
                return keeps_store
            self._pass(arrived, edited)

    def _run(self, broadcast: Broadcast | None) -> None:
        cause: object = "fastdecode: the manager was stopped before this request had finished"
        arrived: deque[Request | str] = deque()
        try:
            with broadcast.running() if broadcast else nullcontext():
                keeps_store = self._run_passes(arrived, broadcast)
        except BaseException as error:  # or whoever waits for an output would wait forever
            logger.exception("fastdecode: continuous batching has failed")
            self.background_thread_status.fatal_error = cause = error
            keeps_store = False
        with self._changed:
            left = [*(broadcast.unadmitted() if broadcast else ()), *arrived, *self._inbox]
            self._inbox = []
            self._stopping = "hard"
            self._in_pass = False
            outputs = [request.failure(cause) for request in left if isinstance(request, Request)]
            if len(self.batcher) or not keeps_store:
                outputs += self.batcher.fail_all(cause)
            self._deliver(outputs)
            self._mailbox.set_open(False)
            self._changed.notify_all()
