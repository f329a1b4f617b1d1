"""Run a TorchRL program on mps with no edit, as python would run it."""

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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._switch.log import log
from .._switch.sources import TOLD, compiled
from .._switch.start import after_import, install_with_torchrl

_USAGE = "%(prog)s [--device mps] [--] (SCRIPT | -m MODULE) [ARGS ...]"
_CHOOSES_A_DEVICE = r"cuda\.is_available\(", r"""device\w*\b[^#]*[=(]\s*["'](cpu|cuda)"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument(
        "--device", choices=["mps"], help="have the program's own code choose mps where it chooses CUDA"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", metavar="SCRIPT | MODULE", help="all that follows it is the program's own")


def count_own(words: list[str]) -> int:
    """How many of `words` are for `run`: its options and the program's name."""
    count = 0
    while count < len(words) and words[count].startswith("-") and words[count - 1 : count] != ["--"]:
        count += 2 if len(words[count]) > 2 and "--device".startswith(words[count]) else 1
    return count + 1


def run_program(program: str, arguments: list[str], is_module: bool) -> None:
    """Become the program. Its errors go on to the interpreter, which gives the traceback and the exit status."""
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv = ["-m" if is_module else program, *arguments]
    path = os.path.abspath(program)
    is_folder = not is_module and pkgutil.get_importer(path) is not None
    if not sys.flags.safe_path:
        del sys.path[0]
    if is_folder or not sys.flags.safe_path:
        sys.path.insert(0, os.getcwd() if is_module else path if is_folder else str(Path(path).resolve().parent))
    folder = Path(sys.path[0]).resolve()
    sys.excepthook = _without_our_frames(sys.excepthook)
    after_import("torch", _watch_optimizers)
    try:
        if is_module or is_folder:
            spec = _find(program, path if is_folder else None)
            sys.argv[0] = spec.origin if is_module else program
            vars(main).update(vars(importlib.util.module_from_spec(spec)), __name__="__main__")
            code = spec.loader.get_code(spec.name)
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            code = compiled(path)
        exec(code, vars(main))
    except SystemExit as leaving:
        if not leaving.code:
            atexit.register(_say_if_unused, folder)
        elif leaving.__context__ is not None and (note := _explained(leaving.__context__)):
            print(note, file=sys.stderr)  # Hydra has printed the error itself.
        raise
    atexit.register(_say_if_unused, folder)


def run(args: argparse.Namespace) -> int:
    """Check what can be refused in one line, and put the hooks in place."""
    if not args.module and not os.path.exists(args.program):
        hint = "Leave python out: mps-transforms run SCRIPT." if "python" in args.program else "For a module, use -m."
        raise FileNotFoundError(f"There is no file {args.program!r}. {hint}")
    install_with_torchrl(rewrites=args.device is not None)
    return 0


def _find(name: str, folder: str | None) -> Any:
    """What `python -m name` runs, or `python folder`. `runpy` would undo `__main__` before the exit handlers."""
    try:
        spec = (
            importlib.util.find_spec(name)
            if folder is None
            else importlib.machinery.PathFinder.find_spec("__main__", [folder])
        )
    except ModuleNotFoundError as error:
        if not name.startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        sys.exit(f"mps-transforms run: Found no module to run for {name!r}. For a file, leave -m out.")
    return spec if spec.submodule_search_locations is None else _find(f"{name}.__main__", None)


def _explained(error: BaseException) -> str | None:
    if "torch" not in sys.modules or not isinstance(error, Exception):
        return None
    importlib.import_module("torchrl")
    from .._diagnosis.errors import add_note

    return add_note(error)


def _without_our_frames(report: Callable[..., Any]) -> Callable[..., None]:
    def trimmed(kind: type, error: BaseException, traceback: Any) -> None:
        ours = traceback
        while ours is not None and ours.tb_frame.f_code is not run_program.__code__:
            ours = ours.tb_next
        traceback = traceback if ours is None else ours.tb_next
        _explained(error)
        report(kind, error.with_traceback(traceback), traceback)

    return trimmed


def _watch_optimizers() -> None:
    """A program that trains on `mps` has used it, though it may have needed nothing of the switch."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def note(optimizer: Any, *args: Any) -> None:
        if any(group["params"] and group["params"][0].is_mps for group in optimizer.param_groups):
            log.note_use()

    register_optimizer_step_pre_hook(note)


def _say_if_unused(folder: Path) -> None:
    torch = sys.modules.get("torch")
    tensors = (each for each in gc.get_objects() if torch is not None and issubclass(type(each), torch.Tensor))
    if not log.is_unused() or any(tensor.is_mps for tensor in tensors) or not log.is_first(TOLD):
        return
    if torch is not None and not torch.backends.mps.is_available():
        advice = "This machine has none; mps-transforms check says why."
    elif (line := next(_device_lines(folder), None)) is not None:
        advice = f"To use it, set the device to torch.device('mps') in\n  {line}"
    else:
        advice = "To use it, set the program's device to 'mps', in its settings or its code."
    print(f"mps-transforms: this program never used mps. {advice}", file=sys.stderr)


def _device_lines(folder: Path) -> Iterator[str]:
    """The lines of the program's own modules that choose a device, the likeliest first."""
    files = [
        vars(module).get("__file__") for module in (sys.modules["__main__"], *sys.modules.copy().values()) if module
    ]
    own = [
        file for file in files if file and Path(file).resolve().is_relative_to(folder) and "site-packages" not in file
    ]
    for pattern in _CHOOSES_A_DEVICE:
        for file in dict.fromkeys([*filter(None, files[:1]), *own]):
            for number, line in enumerate(linecache.getlines(file), 1):
                if re.search(pattern, line.partition("#")[0]):
                    yield f"{file}:{number}: {line.strip()}"
