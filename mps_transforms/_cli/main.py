"""Parses the command line, and turns bad input into one line."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from . import run

_COMMANDS = ("run", "ppo", "play", "check", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    parser = _Parser(prog="mps-transforms", description="TorchRL on Apple Silicon.")
    commands = parser.add_subparsers(dest="command", required=True)
    words = list(sys.argv[1:] if argv is None else argv)
    for name in ["run"] if words[:1] == ["run"] else _COMMANDS:  # The others import PyTorch.
        module = importlib.import_module(f".{name}", __package__)
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    ours = len(words) if words[:1] != ["run"] else 1 + run.count_own(words[1:])
    args = parser.parse_args(words[:ours])
    if args.command == "run":
        if (status := _in_one_line(args)) == 0:
            run.run_program(args.program, words[ours:], args.module)
        return status
    importlib.import_module("gymnasium")  # Before the filter below, because importing it adds one of its own.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Gymnasium calls the tutorial's v4 env out of date.
        return _in_one_line(args)


def _in_one_line(args: argparse.Namespace) -> int:
    try:
        return importlib.import_module(f".{args.command}", __package__).run(args)
    except KeyboardInterrupt:
        return 130
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        if os.environ.get("MPS_TRANSFORMS_TRACEBACK"):
            raise
        message = str(error) if "Traceback" in str(error) else " ".join(str(error).split())
        print(f"mps-transforms {args.command}: {message}", file=sys.stderr)
        return 1
