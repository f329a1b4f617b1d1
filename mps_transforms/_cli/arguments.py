"""Argument types that the subcommands share."""

from __future__ import annotations

import argparse
import ast
import contextlib
import importlib
import json
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

# The user's own env and policy, named on the command line as module:function.


def function_named(target: str) -> tuple[str, str] | None:
    """The module or file and the function that `target` names, if it names one."""
    if target.endswith(".py"):
        raise ValueError(f"Name the function that makes the env too, as in {target}:make_env.")
    # A Gymnasium id may name a module too, as in ale_py:ALE/Pong-v5, but what follows is no Python name.
    named = re.fullmatch(r"(.+):([^\W\d][\w.]*)", target.strip())
    return named and (named[1], named[2])


def env_and_policy(made: Any) -> tuple[Any, Any]:
    """What such a function has returned, as an env and a policy or `None`."""
    env, policy = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if policy is not None and not callable(policy):
        raise ValueError(f"The function must return an env or (env, policy), and its policy is {policy!r}.")
    return env, policy


@contextlib.contextmanager
def imported(source: str, name: str) -> Iterator[Callable[[], Any]]:
    """The function `name` of a module or a file. Within the block, its neighbours can be imported, also by workers."""
    file = Path(source).expanduser()
    if source.endswith(".py") and not file.is_file():
        raise ImportError(f"Can't import {source}:{name}: there is no such file.")
    folder, module = (file.resolve().parent, file.stem) if source.endswith(".py") else (Path.cwd(), source)
    sys.path.insert(0, str(folder))  # A console script, unlike `python -m`, doesn't search the current directory.
    try:
        try:
            function: Any = importlib.import_module(module)
            if source.endswith(".py") and Path(function.__file__ or "").resolve() != file.resolve():
                raise ImportError(f"another module is called {module!r}, so rename the file")
            for part in name.split("."):
                function = getattr(function, part)
        except (Exception, SystemExit) as error:
            raise ImportError(f"Can't import {source}:{name}: {type(error).__name__}: {error}") from error
        if not callable(function) or isinstance(function, torch.nn.Module):
            raise ValueError(f"{source}:{name} is not a function. Name one that returns an env or (env, policy).")
        yield function
    finally:
        sys.path.remove(str(folder))


MAX_LAYERS, MAX_WIDTH = 16, 4096

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "-inf": -math.inf}

_EXPONENT = r"([eE][+-]?\d+)?"
_WITH_GROUPING_COMMAS = re.compile(r"[+-]?[1-9]\d*((,\d{3})*|(,\d{2})*),\d{3}(\.\d*)?" + _EXPONENT)  # 1,000.5
_WITH_DECIMAL_COMMA = re.compile(r"[+-]?(\d*|\d{1,3}([.'\s]\d{3})+),\d+" + _EXPONENT)  # 9,81 or 1.000,5


def count(least: int = 1, most: int = 10**12) -> Callable[[str], int]:
    """A parser of whole numbers, written as 50000, 50,000, 50_000, 50k or 5e4."""

    def parse(text: str) -> int:
        digits = re.sub(r",(?=\d{3}(,|$))", "", text.strip().lower())
        try:
            value = float(re.sub("m$", "e6", re.sub("k$", "e3", digits)))
        except ValueError:
            value = float("nan")
        if not (least <= value <= most and value.is_integer()) or re.fullmatch(r"\d+\.\d{3}", digits):
            raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number from {least} to {most:,}")
        return int(value)

    return parse


seed = count(0, 2**32 - 1)


def fraction(example: str, may_be_zero: bool = False) -> Callable[[str], float]:
    """A parser of numbers up to 1."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < (value := float(text)) <= 1 or (may_be_zero and value == 0):
                return value
        least = "from 0 to 1" if may_be_zero else "above 0 and at most 1"
        raise argparse.ArgumentTypeError(f"{text!r} isn't a number {least}, such as {example}")

    return parse


def processes(text: str) -> int | str:
    return "auto" if text.strip().lower() == "auto" else count(most=1024)(text)


def writable(path: Path, option: str) -> Path:
    """`path` with its `~` expanded, if it can name a file."""
    if (path := path.expanduser()).is_dir() or not path.parent.is_dir():
        raise ValueError(f"Can't write {path}. Give {option} a file in a folder that exists.")
    return path


class Widths(argparse.Action):
    """Reads the widths of layers, written as 256,128 or 256 128 or [256, 128]."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        words = (text := " ".join(values)).strip("[]() ").replace(",", " ").split()
        if not 1 <= len(words) <= MAX_LAYERS or not all(_is_width(word) for word in words):
            raise argparse.ArgumentError(
                self, f"{text!r} isn't 1 to {MAX_LAYERS} widths from 1 to {MAX_WIDTH}, such as 256,128,64"
            )
        setattr(namespace, self.dest, tuple(map(int, words)))


def _is_width(word: str) -> bool:
    return bool(re.fullmatch("[1-9][0-9]{0,3}", word)) and int(word) <= MAX_WIDTH  # So 1,024 isn't read as two.


class EnvArguments(argparse.Action):
    """Reads name=value, where a value is a Python literal or else text. Nothing is evaluated."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        found = dict(getattr(namespace, self.dest) or {})
        for name, has_value, text in (each.partition("=") for each in values):
            if not (has_value and name.strip().isidentifier()):
                raise argparse.ArgumentError(self, f"{name + has_value + text!r} isn't name=value, such as g=9.81")
            if advice := _advice_on_commas(name.strip(), text.strip()):
                raise argparse.ArgumentError(self, advice)
            try:
                found[name.strip()] = _literal(text.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cause = "isn't made of numbers, quoted text, lists and dicts, such as [1, 'a']"
                raise argparse.ArgumentError(self, f"the value of {name} {cause}") from None
        setattr(namespace, self.dest, found)


def _advice_on_commas(name: str, text: str) -> str | None:
    """If `text` may be a number with a comma, say how to write each meaning. Python would read 1,000 as (1, 0)."""
    numbers = []
    if _WITH_GROUPING_COMMAS.fullmatch(text):
        numbers.append(text.replace(",", ""))
    if _WITH_DECIMAL_COMMA.fullmatch(text):
        ungrouped = re.sub(r"[.'\s]", "", text)
        numbers.append(str(float(ungrouped.replace(",", "."))))
    if not numbers:
        return None
    items = []
    for item in re.sub(r"['\s]", "", text).split(","):
        without_leading_zeros = re.sub(r"^([+-]?)0+(?=\d)", r"\1", item)  # Python refuses 050.
        items.append(without_leading_zeros if item.strip("+-") else "0")
    as_number = " or ".join(f"{name}={number}" for number in numbers)
    as_tuple = f"'{name}=({', '.join(items)})'"
    return f"{name}={text} may be a number or a tuple. Write {as_number} for a number, or {as_tuple} for a tuple"


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return json.loads(text) if text.startswith(tuple("[{(")) else text
    json.dumps(value)  # What that refuses, such as a set, can't be saved.
    return value
