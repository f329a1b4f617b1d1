"""The `run` command: execute an unedited TorchRL program as `python` would, with the switch on.

The *switch* is this library's set of hooks on TorchRL, which make a program's envs, collectors and buffers work on
`mps`. `main.py` calls `run`, which arranges for the hooks, and then `run_program`. If the program ends without having
used `mps`, a message says which line to change.
This file imports no PyTorch, since the program may set environment variables before its own import of PyTorch.
"""

from __future__ import annotations

import argparse
import atexit
import builtins
import gc
import importlib.machinery
import importlib.util
import linecache
import os
import pkgutil
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._switch.log import log
from .._switch.sources import DEVICE_ADVICE_MARKER, compile_program_file
from .._switch.start import after_import, install_with_torchrl

SUMMARY = "Run a TorchRL program on mps without editing it. The program starts as it would under python."

# Patterns for a line of source that chooses a device, with the most reliable pattern first.
_DEVICE_CHOICES = (
    r"cuda\.is_available\(",
    r"""device\w*\b[^#]*[=(]\s*["'](cpu|cuda)""",  # As in device = "cpu" or torch.device("cuda:0").
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--device mps] [--] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--device", choices=["mps"], help="Make the program's own code choose mps wherever it would choose CUDA."
    )
    parser.add_argument("-m", dest="module", action="store_true", help="Run a module, as python -m does.")
    parser.add_argument(
        "program", metavar="SCRIPT | MODULE", help="Run this program. All arguments after its name are passed to it."
    )


def count_own_words(words: list[str]) -> int:
    """Count the words after `mps-transforms run` that belong to this command: its options and the program's name."""
    index = 0
    while index < len(words) and words[index].startswith("-"):
        option = words[index]
        index += 1
        if option == "--":  # The next word is the program's name, even if it starts with a dash.
            break
        if option.startswith("--") and "--device".startswith(option):  # argparse also accepts a prefix, such as --dev.
            index += 1  # Skip the option's value.
    return index + 1


def run(args: argparse.Namespace) -> int:
    """Check that the program exists, and arrange that the switch is turned on when the program imports TorchRL."""
    if not args.module and not os.path.exists(args.program):
        hint = "Leave python out: mps-transforms run SCRIPT." if "python" in args.program else "For a module, use -m."
        raise FileNotFoundError(f"There is no file {args.program!r}. {hint}")
    install_with_torchrl(rewrites=args.device is not None)  # With --device, CUDA is rewritten to mps in the sources.
    return 0


def run_program(program: str, arguments: list[str], is_module: bool) -> None:
    """Execute the program as `__main__`. Its errors reach the interpreter, which prints them and sets the exit status.

    `runpy` isn't used, because it restores `__main__` before the program's exit handlers have run.
    """
    main = types.ModuleType("__main__")
    main_globals = vars(main)
    main_globals["__builtins__"] = builtins
    sys.modules["__main__"] = main
    sys.argv = ["-m" if is_module else program, *arguments]  # Python also shows "-m" there until it finds the module.
    path = os.path.abspath(program)
    is_folder = not is_module and pkgutil.get_importer(path) is not None  # A zip file counts too.
    _set_first_import_path(path, is_module, is_folder)
    program_folder = Path(sys.path[0]).resolve()
    sys.excepthook = _wrap_excepthook(sys.excepthook)
    after_import("torch", _watch_optimizers)
    try:
        if is_module or is_folder:
            spec = _find_main_spec(program, path if is_folder else None)
            sys.argv[0] = spec.origin if is_module else program
            # An empty module from the spec has the right `__file__`, `__package__`, `__spec__` and so on.
            main_globals.update(vars(importlib.util.module_from_spec(spec)), __name__="__main__")
            code = spec.loader.get_code(spec.name)
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            main_globals.update(__file__=path, __cached__=None, __loader__=loader)
            code = compile_program_file(
                path
            )  # This applies the rewriting of --device, which imported modules get from a hook.
        exec(code, main_globals)
    except SystemExit as exit_request:
        if not exit_request.code:
            atexit.register(_warn_if_mps_unused, program_folder)
        elif exit_request.__context__ is not None:
            # Hydra catches an error, prints it and exits. The excepthook never sees that error, so explain it here.
            note = _add_diagnosis(exit_request.__context__)
            if note:
                print(note, file=sys.stderr)
        raise
    atexit.register(_warn_if_mps_unused, program_folder)


def _set_first_import_path(path: str, is_module: bool, is_folder: bool) -> None:
    """Replace this command's own entry in `sys.path` with the entry that Python would add for the program at `path`."""
    if sys.flags.safe_path:  # Under `python -P`, there is an entry only for a program that is a folder.
        if is_folder:
            sys.path.insert(0, path)
    elif is_module:
        sys.path[0] = os.getcwd()
    elif is_folder:
        sys.path[0] = path
    else:
        sys.path[0] = str(Path(path).resolve().parent)


def _find_main_spec(name: str, folder: str | None) -> Any:
    """Return the spec of the module that `python folder` would run or, with no `folder`, `python -m name`."""
    try:
        if folder is None:
            spec = importlib.util.find_spec(name)
        else:
            spec = importlib.machinery.PathFinder.find_spec("__main__", [folder])
    except ModuleNotFoundError as error:
        # `find_spec` imports the parent packages. If a parent exists and its own imports fail, that is a real error.
        is_parent_missing = name.startswith(f"{error.name}.")
        if not is_parent_missing:
            raise
        spec = None
    if spec is None:
        sys.exit(f"mps-transforms run: Found no module to run for {name!r}. For a file, leave -m out.")
    is_package = spec.submodule_search_locations is not None
    return _find_main_spec(f"{name}.__main__", None) if is_package else spec


def _wrap_excepthook(excepthook: Callable[..., Any]) -> Callable[..., None]:
    """Wrap `excepthook` so that an error gets a diagnosis, and its traceback starts in the program, as under Python."""

    def wrapper(kind: type, error: BaseException, traceback: Any) -> None:
        entry = traceback
        while entry is not None and entry.tb_frame.f_code is not run_program.__code__:
            entry = entry.tb_next
        if entry is not None:
            traceback = entry.tb_next
        _add_diagnosis(error)
        excepthook(kind, error.with_traceback(traceback), traceback)

    return wrapper


def _add_diagnosis(error: BaseException) -> str | None:
    """If `error` has a known cause, such as float64 on `mps`, attach a note with the repair, and return the note."""
    if "torch" not in sys.modules or not isinstance(error, Exception):
        return None
    # Importing TorchRL turns the switch on, which imports `_diagnosis`. So TorchRL goes first, to avoid a cycle.
    importlib.import_module("torchrl")
    from .._diagnosis.errors import add_note

    return add_note(error)


def _watch_optimizers() -> None:
    """Record a use of `mps` when an optimiser steps there. A program can train on `mps` without needing the switch."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def record_use(optimizer: Any, *args: Any) -> None:
        if any(group["params"] and group["params"][0].is_mps for group in optimizer.param_groups):
            log.record_mps_use()

    register_optimizer_step_pre_hook(record_use)


def _warn_if_mps_unused(program_folder: Path) -> None:
    """Say how to use `mps` if neither the program nor its child processes, which share `log`, have used it."""
    torch = sys.modules.get("torch")
    if not log.is_unused() or (torch is not None and _has_mps_tensor(torch)):
        return
    if not log.is_first(
        DEVICE_ADVICE_MARKER
    ):  # The program has already been told to use --device, or has had this warning.
        return
    if torch is not None and not torch.backends.mps.is_available():
        advice = "This machine has none; mps-transforms check says why."
    else:
        line = _find_device_choice(program_folder)
        if line is None:
            advice = "To use it, set the program's device to 'mps', in its settings or its code."
        else:
            advice = f"To use it, set the device to torch.device('mps') in\n  {line}"
    print(f"mps-transforms: this program never used mps. {advice}", file=sys.stderr)


def _has_mps_tensor(torch: Any) -> bool:
    # `isinstance` would read `__class__`, which runs code in lazy proxies and raises in dead weak references.
    return any(issubclass(type(value), torch.Tensor) and value.is_mps for value in gc.get_objects())


def _find_device_choice(program_folder: Path) -> str | None:
    """Return the line of the program that most likely chooses its device, with its file and number."""
    files = _program_files(program_folder)
    for pattern in _DEVICE_CHOICES:
        for file in files:
            for number, line in enumerate(linecache.getlines(file), start=1):
                code, _, _ = line.partition("#")
                if re.search(pattern, code):
                    return f"{file}:{number}: {line.strip()}"
    return None


def _program_files(program_folder: Path) -> list[str]:
    """Return the main file, and then the files of the imported modules in `program_folder`, except installed ones."""
    main_file = vars(sys.modules["__main__"]).get("__file__")
    files = [main_file] if main_file else []
    for module in sys.modules.copy().values():
        file = vars(module).get("__file__") if module else None  # `getattr` could make a lazy module load itself.
        if not file or file in files or "site-packages" in file:
            continue
        if Path(file).resolve().is_relative_to(program_folder):
            files.append(file)
    return files
