"""The cases of `generate_batch`, `score`, the server, `load`, `quantize` and the ops."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import batching
import torch
from common import CPU, weight_bytes

import fastdecode
from fastdecode.measure.op_cases import Maker
from fastdecode.measure.op_list import Point
from fastdecode.measure.op_sweep import without_python
from fastdecode.measure.op_timing import cold_seconds
from fastdecode.measure.timing import random_prompt, wall_seconds
from fastdecode.measure.work import ModelWork, Work
from fastdecode.ops.registry import choose_backend
from ranking import variants
from ranking.generating import PLAIN
from ranking.loop import Case, Subject, Trial


def generate_batch(count: int) -> Case:
    def prepare(subject: Subject) -> Trial:
        model = subject.model
        requests = batching.workload(count, model.config.vocab_size)
        tokens = sum(new for _, new in requests)
        work = ModelWork(model).requests([(len(prompt), new) for prompt, new in requests], batching.SLOTS)
        return Trial(lambda: tokens / batching.rate(model, requests), work, tokens)

    return Case("generate_batch", "uneven requests", f"{count} requests, {batching.SLOTS} slots", prepare)


def score(batch: int, tokens: int, states: bool = False) -> Case:
    def prepare(subject: Subject) -> Trial:
        model = subject.model
        chosen = [variants.middle(model)] if states else False
        call = partial(fastdecode.score, model, random_prompt(model, batch, tokens), output_hidden_states=chosen)
        work = ModelWork(model).forward(batch, tokens - 1, logits=tokens - 1)
        return Trial(partial(wall_seconds, call, CPU), work, batch * tokens)

    feature = "score with one layer's hidden states" if states else PLAIN
    return Case("score", feature, f"batch {batch}, text {tokens}", prepare)


def server(clients: int, new: int = 32) -> Case:
    """Each client sends two requests. Every call has new prompts of the same lengths, so no prefix is cached."""

    def prepare(subject: Subject) -> Trial:
        import serving

        model = subject.model
        running = subject.once(subject.enter_context, subject.once(serving.serving, model))
        lengths = [len(prompt) for prompt in serving.workload(2 * clients, clients)]

        def seconds() -> float:
            prompts = [torch.randint(3, model.config.vocab_size, (length,)).tolist() for length in lengths]
            return len(lengths) * new / serving.over_http(running, prompts, clients, new).rate

        return Trial(seconds, ModelWork(model).requests([(each, new) for each in lengths], clients), len(lengths) * new)

    return Case("server", "streaming", f"clients {clients}", prepare)


def _saved(subject: Subject, kind: str) -> Path:
    import loading

    folder = Path(subject.enter_context(TemporaryDirectory()), kind)
    if kind == PLAIN:
        subject.model.save_pretrained(folder)
    else:
        loading.write(folder, subject.once(_saved, subject, PLAIN), kind)
    return folder


def load(kind: str) -> Case:
    """Times `fastdecode.load` and the first token, since mapped files aren't read before that."""

    def prepare(subject: Subject) -> Trial:
        folder = subject.once(_saved, subject, kind)
        prompt = random_prompt(subject.model, 1, 1)
        first_token = partial(wall_seconds, lambda: fastdecode.load(folder).generate(prompt, max_new_tokens=1), CPU)
        return Trial(first_token, Work(sum(file.stat().st_size for file in folder.glob("*.safetensors"))))

    return Case("load", kind, "to the first token", prepare)


def quantize(dtype: str) -> Case:
    """Times `fastdecode.quantize`. That is slow, so it runs once, and the cases of those weights use its result."""

    def prepare(subject: Subject) -> Trial:
        packed, seconds = subject.once(variants.quantized, subject.model, dtype)
        return Trial(lambda: seconds, Work(weight_bytes(subject.model) + weight_bytes(packed)))

    return Case("quantize", dtype, "one call", prepare)


def op(point: Point) -> Case:
    def prepare(subject: Subject) -> Trial:
        case = point.case(Maker(CPU, torch.float32))
        call = without_python(case, choose_backend("auto", CPU))
        return Trial(lambda: cold_seconds(call, CPU, case.period), case.work(CPU))

    return Case("ops", point.op, str(point).partition(", ")[2], prepare)
