"""Parsers for the values of the subcommands' options: numbers, layer widths, env arguments and the user's functions.

People write numbers in many notations, such as 50k, 50,000 or 9,81. A value that could mean two things is refused,
and is never guessed at.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import importlib
import json
import math
import operator
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

MAX_ENVS = 1024
MAX_LAYERS = 16
MAX_WIDTH = 4096

_NAMED_VALUES = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "-inf": -math.inf}

_EXPONENT = r"([eE][+-]?\d+)?"
# As in 1,000.5, or in India's 10,00,000.
_WITH_GROUPING_COMMAS = re.compile(r"[+-]?[1-9]\d*((,\d{3})*|(,\d{2})*),\d{3}(\.\d*)?" + _EXPONENT)
# As in 9,81 or 1.000,5.
_WITH_DECIMAL_COMMA = re.compile(r"[+-]?(\d*|\d{1,3}([.'\s]\d{3})+),\d+" + _EXPONENT)


def whole_number(least: int = 1, most: int = 10**12) -> Callable[[str], int]:
    """Make a parser of whole numbers, which may be written as 50000, 50,000, 50_000, 50k, 0.05m or 5e4."""

    def parse(text: str) -> int:
        digits = re.sub(r",(?=\d{3}(,|$))", "", text.strip().lower())  # Remove the commas between thousands.
        is_ambiguous = re.fullmatch(r"\d+\.\d{3}", digits)  # In much of the world, 50.000 means fifty thousand.
        digits = re.sub("k$", "e3", digits)
        digits = re.sub("m$", "e6", digits)
        value = _float_or_nan(digits)
        if is_ambiguous or not (least <= value <= most and value.is_integer()):
            raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number from {least} to {most:,}")
        return int(value)

    return parse


seed = whole_number(0, 2**32 - 1)


def fraction(example: str, may_be_zero: bool = False) -> Callable[[str], float]:
    """Make a parser of numbers between 0 and 1. Its error message shows `example`."""

    def parse(text: str) -> float:
        value = _float_or_nan(text)
        if 0 < value <= 1 or (may_be_zero and value == 0):
            return value
        allowed = "from 0 to 1" if may_be_zero else "above 0 and at most 1"
        raise argparse.ArgumentTypeError(f"{text!r} isn't a number {allowed}, such as {example}")

    return parse


def number_or_auto(text: str) -> int | str:
    """Parse a number of processes, or the word "auto"."""
    if text.strip().lower() == "auto":
        return "auto"
    return whole_number(most=MAX_ENVS)(text)


def _float_or_nan(text: str) -> float:
    """Parse a number. Any other text gives NaN, which fails every check of a range."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def output_file(path: Path, option: str) -> Path:
    """Expand the `~` in `path`, which is the value of `option`, and check that a file can have that name."""
    path = path.expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Can't write {path}. Give {option} a file in a folder that exists.")
    return path


class Widths(argparse.Action):
    """Reads the widths of layers, written as 256,128 or 256 128 or [256, 128]."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        text = " ".join(values)
        words = text.strip("[]() ").replace(",", " ").split()
        if not 1 <= len(words) <= MAX_LAYERS or not all(_is_width(word) for word in words):
            raise argparse.ArgumentError(
                self, f"{text!r} isn't 1 to {MAX_LAYERS} widths from 1 to {MAX_WIDTH}, such as 256,128,64"
            )
        setattr(namespace, self.dest, tuple(int(word) for word in words))


def _is_width(word: str) -> bool:
    # A leading zero is refused, so that 1,024 isn't read as the two widths 1 and 24.
    return bool(re.fullmatch("[1-9][0-9]{0,3}", word)) and int(word) <= MAX_WIDTH


class EnvArguments(argparse.Action):
    """Collects name=value pairs in a dict. A value is a Python or JSON literal, or else text. No code is run."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        arguments = dict(getattr(namespace, self.dest) or {})  # The option may be given several times.
        for pair in values:
            name, equals_sign, text = (part.strip() for part in pair.partition("="))
            if not (equals_sign and name.isidentifier()):
                raise argparse.ArgumentError(self, f"{pair!r} isn't name=value, such as g=9.81")
            advice = _advice_on_commas(name, text)
            if advice:
                raise argparse.ArgumentError(self, advice)
            try:
                arguments[name] = _parse_value(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # All that `literal_eval` raises.
                cause = "isn't made of numbers, quoted text, lists and dicts, such as [1, 'a']"
                raise argparse.ArgumentError(self, f"the value of {name} {cause}") from None
        setattr(namespace, self.dest, arguments)


def _parse_value(text: str) -> Any:
    """Parse the value of an env's argument. Text that isn't a literal, and starts with no bracket, stays text."""
    if text.lower() in _NAMED_VALUES:
        return _NAMED_VALUES[text.lower()]
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's parser warns about some text, such as "1or".
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return json.loads(text) if text.startswith(("[", "{", "(")) else text
    json.dumps(value)  # Raise now for a value that a run couldn't write to its settings.json, such as a set.
    return value


def _advice_on_commas(name: str, text: str) -> str | None:
    """If `text` may be a number with a comma, say how to write each meaning. Python would read 9,81 as a tuple."""
    numbers = []
    if _WITH_GROUPING_COMMAS.fullmatch(text):
        numbers.append(text.replace(",", ""))
    if _WITH_DECIMAL_COMMA.fullmatch(text):
        ungrouped = re.sub(r"[.'\s]", "", text)
        numbers.append(str(float(ungrouped.replace(",", "."))))
    if not numbers:
        return None
    tuple_items = []
    for item in re.sub(r"['\s]", "", text).split(","):
        has_digits = bool(item.strip("+-"))  # The first item of ",5" has none.
        without_leading_zeros = re.sub(r"^([+-]?)0+(?=\d)", r"\1", item)  # Python refuses 050.
        tuple_items.append(without_leading_zeros if has_digits else "0")
    as_number = " or ".join(f"{name}={number}" for number in numbers)
    as_tuple = f"'{name}=({', '.join(tuple_items)})'"
    return f"{name}={text} may be a number or a tuple. Write {as_number} for a number, or {as_tuple} for a tuple"


class FunctionName(NamedTuple):
    """The name of a user's function that returns an env or (env, policy). `source` is a module or a .py file."""

    source: str
    name: str

    def __str__(self) -> str:
        return f"{self.source}:{self.name}"


def parse_function_name(text: str) -> FunctionName | None:
    """Parse module:function or file.py:function. Return `None` for any other text, such as a Gymnasium id."""
    if text.endswith(".py"):
        raise ValueError(f"Name the function that makes the env too, as in {text}:make_env.")
    # A Gymnasium id may also have a colon, as in ale_py:ALE/Pong-v5, but no dotted Python name comes after it.
    match = re.fullmatch(r"(?P<source>.+):(?P<name>[^\W\d][\w.]*)", text.strip())
    return FunctionName(match["source"], match["name"]) if match else None


@contextlib.contextmanager
def imported_function(target: FunctionName) -> Iterator[Callable[[], Any]]:
    """Import the user's function. Within the block its folder is on `sys.path`, which worker processes inherit."""
    if target.source.endswith(".py"):
        file = Path(target.source).expanduser().resolve()
        if not file.is_file():
            raise ImportError(f"Can't import {target}: there is no such file.")
        folder = str(file.parent)
    else:
        file = None
        folder = str(Path.cwd())  # A console script, unlike `python -m`, doesn't search the working folder.
    sys.path.insert(0, folder)
    try:
        yield _import_function(target, file)
    finally:
        sys.path.remove(folder)


def _import_function(target: FunctionName, file: Path | None) -> Callable[[], Any]:
    """Import `target`. `file` is its source's absolute path, or `None` if the source is a module's name."""
    module_name = target.source if file is None else Path(target.source).stem
    try:
        module = importlib.import_module(module_name)
        if file is not None and Path(module.__file__ or "").resolve() != file:
            raise ImportError(f"another module is called {module_name!r}, so rename the file")
        function = operator.attrgetter(target.name)(module)  # The name may have dots, as in Setup.make.
    except (Exception, SystemExit) as error:
        raise ImportError(f"Can't import {target}: {type(error).__name__}: {error}") from error
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise ValueError(f"{target} is not a function. Name one that returns an env or (env, policy).")
    return function


def split_env_and_policy(result: Any) -> tuple[Any, Any]:
    """Split the `result` of the user's function into the env and the policy, which is `None` if there is no policy."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair:
        return result, None
    env, policy = result
    if policy is not None and not callable(policy):
        raise ValueError(f"The function must return an env or (env, policy), and its policy is {policy!r}.")
    return env, policy
