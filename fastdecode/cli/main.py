"""Parses the command line, and reports errors in one line."""

import argparse
import sys
from collections.abc import Sequence

import torch

from fastdecode.cli import bench, chat, check, generate, serve


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastdecode", description="Fast generation for Hugging Face models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"generate": generate, "chat": chat, "serve": serve, "check": check, "bench": bench}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (OSError, ValueError, RuntimeError, MemoryError, ImportError, torch.OutOfMemoryError) as error:
        print(f"fastdecode: error: {str(error).removeprefix('fastdecode: ')}", file=sys.stderr)
        return 1
