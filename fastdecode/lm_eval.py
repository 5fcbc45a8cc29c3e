"""A model for EleutherAI's lm-evaluation-harness, whose log-likelihoods come from our prefill. It needs `lm-eval`."""

from typing import Any

import numpy as np
from tqdm.auto import tqdm

try:
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM, eval_logger
except ImportError as error:
    raise ImportError(f'fastdecode.lm_eval needs lm-eval: pip install "lm-eval[hf]" ({error})') from error

from fastdecode.engine.runner import Runner
from fastdecode.engine.scoring import UNWANTED, Scores
from fastdecode.errors import Obstacle
from fastdecode.hf.api import patch
from fastdecode.hf.runtime import STOCK, Use, inner_model, runtime_of
from fastdecode.hf.score import fill

REQUESTS_AT_ONCE = 512  # they share their prefixes, and move the progress bar together

Request = tuple[tuple[str, str] | None, list[int], list[int]]  # the key for lm-eval's cache, context and continuation


@register_model("fastdecode")
class FastdecodeLM(HFLM):
    """It takes HFLM's arguments, and patches the model unless that is done. Log-likelihoods need no `batch_size`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if STOCK not in vars(type(inner_model(self.model))):
            patch(self.model)

    def _loglikelihood_tokens(
        self, requests: list[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        runtime = runtime_of(inner_model(self.model))
        try:
            runner = runtime.runner_for(self.model, Use.SCORE, on_all_ranks=False)
        except Obstacle as obstacle:
            runtime.report.fall_back(str(obstacle))
            return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
        texts = self._texts(requests)
        order = sorted(range(len(texts)), key=texts.__getitem__)
        size = 1 if runner.hooked else REQUESTS_AT_ONCE  # a hook sees a whole batch, with all of its activations
        answers: dict[int, tuple[float, bool]] = {}
        with tqdm(
            total=len(order), desc="Running loglikelihood requests", disable=disable_tqdm or self.rank != 0
        ) as bar:
            for part in (order[first : first + size] for first in range(0, len(order), size)):
                found = self._answers(runner, [texts[at] for at in part], [requests[at][2] for at in part])
                for at, answer in zip(part, found, strict=True):
                    answers[at] = answer
                    if requests[at][0] is not None:
                        self.cache_hook.add_partial("loglikelihood", requests[at][0], answer)
                bar.update(len(part))
        return [answers[at] for at in range(len(requests))]

    def _texts(self, requests: list[Request]) -> list[list[int]]:
        """What the model reads, as in HFLM: up to `max_length` tokens before each request's last one."""
        limit = self.max_length
        for _, context, continuation in requests:
            if not context or not 0 < len(continuation) <= limit:
                raise ValueError(
                    f"fastdecode: a request needs a context, and a continuation of 1 to max_length={limit:,} tokens, "
                    f"got {len(context):,} and {len(continuation):,} tokens"
                )
        if cut := sum(len(context) + len(continuation) - 1 > limit for _, context, continuation in requests):
            eval_logger.warning(f"{cut:,} requests exceed max_length={limit:,}, and lose the start of their context")
        return [(context + continuation)[-limit - 1 : -1] for _, context, continuation in requests]

    def _answers(self, runner: Runner, texts: list[list[int]], endings: list[list[int]]) -> list[tuple[float, bool]]:
        targets = np.full((len(texts), max(map(len, texts))), UNWANTED)
        for row, text, ending in zip(targets, texts, endings, strict=True):
            row[len(text) - len(ending) : len(text)] = ending
        scores = Scores(targets, runner.layout.device, with_greedy=True)
        fill(inner_model(self.model), runner, texts, scores)
        assert scores.greedy is not None
        sums, counts = scores.logprobs.cpu().double().sum(1).tolist(), scores.greedy.sum(1).tolist()
        return [(total, count == len(ending)) for total, count, ending in zip(sums, counts, endings, strict=True)]
