"""What the CPU benchmarks share: their flags, models, summaries of rounds, and llama.cpp as a peer."""

import argparse
import copy
import json
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fastdecode
from fastdecode.cli.arguments.common import positive
from fastdecode.measure import present
from fastdecode.measure.present import Row
from fastdecode.measure.shapes import SHAPES, random_model
from fastdecode.measure.timing import alternate, time_generate

CPU = torch.device("cpu")
SMALL = ("smollm2-135m", "hybrid-250m")


def parser(description: str | None, rounds: int = 0, shapes: Sequence[str] = (), **lists: Iterable[str]) -> Any:
    """`rounds` and `shapes` are the defaults of those flags. Each of `lists` is a flag that picks from names."""
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if rounds:
        flags.add_argument("--rounds", type=positive, default=rounds)
    if shapes:
        flags.add_argument("--shapes", nargs="+", choices=SHAPES, default=shapes)
    for name, names in lists.items():
        flags.add_argument(f"--{name}", nargs="+", choices=names, default=list(names))
    return flags


def print_tables(tables: Iterable[Iterable[Row]]) -> None:
    """Name the machine, and print each table as soon as it has been measured."""
    print(present.machine(CPU))
    for rows in tables:
        print(f"\n{present.table(list(rows))}", flush=True)


def warm_rounds(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """The sides take turns, after a round that only warms them up."""
    alternate(sides, 1)
    return alternate(sides, rounds)


def ratios(numerators: Sequence[float], denominators: Sequence[float], name: str = "ratio") -> Row:
    """The median and the range of the ratios within each round, which a drift between rounds doesn't change."""
    found = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return {name: statistics.median(found), f"{name}, range": f"{min(found):.2f}-{max(found):.2f}"}


def patched(shape: str | dict[str, Any], dtype: torch.dtype = torch.bfloat16) -> Any:
    return fastdecode.patch(random_model(shape, dtype, CPU), strict=True)


def step_seconds(model: Any, prompt: torch.Tensor, new: int, **settings: Any) -> float:
    """The mean time of a decode step of `generate`, for a prompt of one row."""
    return 1 / time_generate(model, prompt, new, **settings).decode_rate


def weight_bytes(model: Any) -> int:
    """The memory that the parameters hold, with the codes and scales of quantised ones."""
    return sum(part.nbytes for each in model.parameters() for part in getattr(each, "parts", [each]))


def sharing_weights(model: Any) -> Any:
    """A copy of the model's modules, around the same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def number_tokenizer(vocabulary: int) -> Any:
    """The word "<7>" is the token 7. The last token ends a text."""
    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(vocabulary)}, unk_token="<1>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = f"<{vocabulary - 1}>"
    return PreTrainedTokenizerFast(tokenizer_object=words, padding_side="left", pad_token="<0>", eos_token=end)


def in_a_new_process(function: Callable[..., Row], *arguments: object) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


@contextmanager
def llama_cpp(settings: dict[str, Any], weights: str) -> Iterator[Callable[[str], list[float]]]:
    """Yields a function that sends one line to llama_cpp_peer.py, and returns the rates that it answers."""
    script = Path(__file__).with_name("llama_cpp_peer.py")
    command = [sys.executable, str(script), json.dumps(settings), str(torch.get_num_threads()), weights]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdin and peer.stdout
        if not peer.stdout.readline():
            raise SystemExit('llama.cpp could not run this shape. It comes with: pip install ".[llama-cpp]"')

        def ask(line: str) -> list[float]:
            print(line, file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield ask
