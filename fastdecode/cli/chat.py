"""Chat with a model in the terminal. Ctrl-C ends an answer, and Ctrl-D ends the chat."""

import argparse
import importlib
import sys
from contextlib import suppress

import torch

from fastdecode.cli import loading, sampling
from fastdecode.cli.conversation import Conversation
from fastdecode.hf.api import patch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser, shapes=False)
    parser.add_argument("--system", help="the system message")
    parser.add_argument("--max-new-tokens", type=loading.positive, default=1024, help="for each answer; default: 1024")
    sampling.add_arguments(parser)


def _next_message() -> str | None:
    """Read the next line that isn't blank, or return None at the end of the input."""
    while True:
        try:
            if message := input("> ").strip():
                return message
        except KeyboardInterrupt:
            print("\nCtrl-D ends the chat.")
        except EOFError:
            print()
            return None


def run(options: argparse.Namespace) -> int:
    tokenizer = loading.load_tokenizer(options)
    if not tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template: use `fastdecode generate` to continue a text")
    model = patch(loading.load_model(options), backend=options.backend)
    arguments = {"max_new_tokens": options.max_new_tokens, "use_cache": True, **sampling.generate_arguments(options)}
    conversation = Conversation(model, tokenizer, options.system, arguments)
    if options.seed is not None:
        torch.manual_seed(options.seed)
    if sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing and a history
    while (message := _next_message()) is not None:
        cached, new = conversation.answer(message)
        print(f"[{cached} tokens from the cache, {new} new]")
    return 0
