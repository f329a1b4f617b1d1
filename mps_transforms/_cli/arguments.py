"""Argument types that the subcommands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_LAYERS, MAX_WIDTH = 16, 4096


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


def rate(text: str) -> float:
    """A learning rate."""
    try:
        if 0 < (value := float(text)) <= 1:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} isn't a number above 0 and at most 1, such as 0.0003 or 3e-4")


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
