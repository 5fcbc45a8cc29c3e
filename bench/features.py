"""What drafts, prefixes, grammars and uneven rows gain or cost on this CPU, beside a baseline.

The sides of a comparison take turns. For grammars the median ratio counts, and elsewhere each side's best time. Some
parts download SmolLM2.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import common
import torch
from common import CPU
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastdecode
from fastdecode.measure.present import Row
from fastdecode.measure.timing import Stopwatch, alternate, random_prompt, time_generate, wall_seconds

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODE = """def summarise(orders, limit):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        totals[order.customer] = totals.get(order.customer, 0) + order.price * order.quantity
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [{"customer": name, "total": round(total, 2)} for name, total in ranked[:limit]]
"""
REQUESTS = {
    "edit": f"Rename the function to top_customers, and change nothing else:\n```python\n{CODE}```",
    "open-ended": "Write a short story about a fisherman who finds a map.",
}


def fastest(rounds: int, sides: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The fewest seconds that each side returns."""
    return {name: min(times) for name, times in alternate(sides, rounds).items()}


def _trained(**options: Any) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.bfloat16)
    return fastdecode.patch(model, strict=True, **options), AutoTokenizer.from_pretrained(TRAINED)


def _chat(tokenizer: Any, messages: list[dict[str, str]]) -> torch.Tensor:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def drafts(rounds: int) -> Iterator[Row]:
    for name, request in REQUESTS.items():
        model, tokenizer = _trained()
        prompt = _chat(tokenizer, [{"role": "user", "content": request}])
        plain = partial(common.step_seconds, model, prompt, 110)
        lookup = partial(plain, prompt_lookup_num_tokens=10)
        best = fastest(rounds, {"plain": plain, "lookup": lookup})
        yield {
            "case": f"SmolLM2, {name}: lookup over plain decode",
            "ratio": best["plain"] / best["lookup"],
            "plain tokens/s": 1 / best["plain"],
            "acceptance": fastdecode.explain(model).acceptance,
        }


def _seconds_per_token(model: Any, prompts: list[list[int]], **settings: Any) -> float:
    """The mean time of a step of continuous batching, while all requests run."""
    outputs = model.generate_batch(
        prompts, record_timestamps=True, persistent_manager=True, progress_bar=False, **settings
    ).values()
    moments = min((output.timestamps for output in outputs), key=len)[2:]
    return (moments[-1] - moments[0]) / (len(moments) - 1)


def grammars(rounds: int) -> Iterator[Row]:
    model, tokenizer = _trained()
    fields = {"name": {"type": "string", "maxLength": 40}, "born": {"type": "integer"}, "alive": {"type": "boolean"}}
    person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = fastdecode.Grammar(tokenizer, json_schema={"type": "array", "items": person, "minItems": 30})
    prompt = _chat(tokenizer, [{"role": "user", "content": "List thirty famous painters in JSON."}])

    def generate(**settings: Any) -> float:
        whole, first = (
            wall_seconds(partial(model.generate, prompt, max_new_tokens=count, **settings), CPU) for count in (101, 1)
        )
        return (whole - first) / 100

    def batch(size: int) -> Callable[..., float]:
        prompts = [prompt[0].tolist()] * size
        return partial(_seconds_per_token, model, prompts, max_new_tokens=100, do_sample=True, temperature=0.7)

    endless = {"eos_token_id": len(tokenizer) - 1}
    schema = {"a JSON schema": {"grammar": grammar}}
    in_batches = schema | {"penalties": {"frequency_penalty": 0.5}, "top_logprobs=5": {"top_logprobs": 5}}
    cases = [("generate", generate, schema)]
    cases += [(f"generate_batch of {size}", batch(size), in_batches) for size in (1, 8, 32)]
    for name, run, features in cases:
        plain = partial(run, **endless)
        sides = {feature: partial(plain, **settings) for feature, settings in features.items()}
        times = alternate({"plain": plain, **sides}, rounds)
        for feature in features:
            case = f"SmolLM2, {name}, {feature}: speed over plain"
            yield {"case": case} | common.ratios(times["plain"], times[feature])


def _ten_turns(model: Any, tokenizer: Any) -> list[float]:
    fastdecode.clear_prefix_cache(model)
    messages, seconds = [], []
    for turn in range(10):
        messages.append({"role": "user", "content": f"Question {turn}: what does this do?\n{CODE[:220]}"})
        prompt = _chat(tokenizer, messages)
        watch = Stopwatch()
        text = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, streamer=watch.streamer
        )
        seconds.append(watch.first_token_seconds)
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(text[0, prompt.shape[1] :], skip_special_tokens=True)}
        )
    return seconds


def prefixes(rounds: int) -> Iterator[Row]:
    for shape in common.SMALL:
        model = common.patched(shape)
        first_token = partial(time_generate, model, random_prompt(model, 1, 128), 1, do_sample=True)
        best = fastest(
            rounds,
            {str(n): lambda n=n, call=first_token: call(num_return_sequences=n).first_token_seconds for n in (1, 8)},
        )
        yield {
            "case": f"{shape}: first token of 8 samples over 1",
            "ratio": best["8"] / best["1"],
            "base ms": 1e3 * best["1"],
        }
    model, tokenizer = _trained(prefix_cache_bytes=1 << 28)
    first, *_, tenth = map(min, zip(*(_ten_turns(model, tokenizer) for _ in range(min(rounds, 2))), strict=True))
    yield {"case": "SmolLM2: first token of turn 10 over turn 1", "ratio": tenth / first, "base ms": 1e3 * first}


def _whole_seconds(model: Any, batches: list[torch.Tensor], **settings: Any) -> float:
    call = partial(model.generate, pad_token_id=0, eos_token_id=2, **settings)
    return sum(wall_seconds(partial(call, ids, attention_mask=(ids != 0).long()), CPU) for ids in batches)


def _straggler_seconds(model: Any, batch: int) -> float:
    """The time of a decode step, once all rows but the first have ended."""
    moments = []

    def all_but_the_first(ids: torch.Tensor, scores: Any) -> torch.Tensor:
        moments.append(time.perf_counter())
        return torch.arange(len(ids)) > 0

    settings = {"max_new_tokens": 48, "min_new_tokens": 48, "stopping_criteria": [all_but_the_first]}
    _whole_seconds(model, [random_prompt(model, batch, 2).clamp(min=1)], **settings)
    return (moments[-1] - moments[0]) / (len(moments) - 1)


def rows(rounds: int) -> Iterator[Row]:
    for shape in common.SMALL:
        model = common.patched(shape)
        prompts = [random_prompt(model, 1, 500).clamp(min=1), *random_prompt(model, 15, 10).clamp(min=1)[:, None]]
        batch = torch.cat([torch.nn.functional.pad(each, (500 - each.shape[1], 0)) for each in prompts])
        prefill = partial(_whole_seconds, model, max_new_tokens=1)
        best = fastest(rounds, {"together": partial(prefill, [batch]), "apart": partial(prefill, prompts)})
        case = f"{shape}: prompts of 500 and 15 × 10 tokens, as a batch over one by one"
        yield {"case": case, "ratio": best["together"] / best["apart"], "base ms": 1e3 * best["apart"]}
        best = fastest(rounds, {str(size): partial(_straggler_seconds, model, size) for size in (64, 1)})
        case = f"{shape}: a step for 1 live row of 64 over a batch of 1"
        yield {"case": case, "ratio": best["64"] / best["1"], "base ms": 1e3 * best["1"]}


PARTS = {
    "drafts": drafts,
    "grammars": grammars,
    "prefixes": prefixes,
    "rows": rows,
}


def main() -> None:
    options = common.parser(__doc__, rounds=3, parts=PARTS).parse_args()
    common.print_tables(PARTS[part](options.rounds) for part in options.parts)


if __name__ == "__main__":
    main()
