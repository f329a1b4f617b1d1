"""The entry point of the `mps-transforms` command: parse the command line, and report any bad input in one line.

Each subcommand is a module of this package with `SUMMARY`, `add_arguments(parser)` and `run(args)`.
The `run` subcommand executes the user's program, which may configure PyTorch before it imports that. So for `run`,
neither PyTorch nor the other subcommands, which need PyTorch, are imported.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from .run import count_own_words, run_program

_COMMANDS = ("run", "ppo", "play", "check", "bench")
_INTERRUPTED_STATUS = 130  # A shell's exit status for Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] == "run":
        # The words after the program's name belong to the program, so the parser must not see them.
        own_count = 1 + count_own_words(words[1:])
        parser = _make_parser(["run"])
    else:
        own_count = len(words)
        parser = _make_parser(_COMMANDS)
    args = parser.parse_args(words[:own_count])

    if args.command == "run":
        status = _run_reporting_errors(args)  # This only prepares the process for the program.
        if status == 0:
            run_program(args.program, words[own_count:], args.module)  # The program's errors keep their traceback.
        return status

    importlib.import_module("gymnasium")  # Its import adds a warning filter, which would override the one below.
    with warnings.catch_warnings():
        # Gymnasium warns that the default env, InvertedDoublePendulum-v4, is out of date.
        warnings.simplefilter("ignore", DeprecationWarning)
        return _run_reporting_errors(args)


def _run_reporting_errors(args: argparse.Namespace) -> int:
    """Call the subcommand's `run`, and turn an expected kind of error into a message and an exit status."""
    try:
        return _import_command(args.command).run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        if os.environ.get("MPS_TRANSFORMS_TRACEBACK"):
            raise
        message = str(error)
        if "Traceback" not in message:  # An error from a worker process quotes a traceback, which needs its lines.
            message = " ".join(message.split())
        print(f"mps-transforms {args.command}: {message}", file=sys.stderr)
        return 1


def _make_parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = _OneLineParser(prog="mps-transforms", description="Run TorchRL on the GPU of an Apple Silicon Mac.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in commands:
        module = _import_command(name)
        module.add_arguments(subparsers.add_parser(name, help=module.SUMMARY, description=module.SUMMARY))
    return parser


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __package__)


class _OneLineParser(argparse.ArgumentParser):
    """A parser that reports a bad option without printing the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")
