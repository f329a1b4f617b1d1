"""Argument types and defaults that the subcommands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

DEFAULT_ENV = "InvertedDoublePendulum-v4"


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
