"""The format of `checkpoint.pt`."""

from __future__ import annotations

import dataclasses
import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from .settings import Settings

FILE, BEST = "checkpoint.pt", "best.pt"
FORMAT = "mps-transforms ppo"
FORMAT_VERSION = 2
SCORE = "eval_return"
"""The optional entry in which `best.pt` has the mean return of its evaluation."""

_ENTRIES = {
    "settings": dict,
    "frames": int,
    "env": dict,
    "actor": dict,
    "critic": dict,
    "optimizer": dict,
}


def encode(state: dict[str, Any]) -> bytes:
    """The file for `state`, less its metrics, which grow with the run."""
    kept = {name: value for name, value in state.items() if name != "metrics"}
    torch.save(kept | {"format": FORMAT, "format_version": FORMAT_VERSION}, file := io.BytesIO())
    return file.getvalue()


def read(path: Path) -> dict[str, Any]:
    """What the file holds. None of its code is run."""
    advice = "Restore it from a copy, or start a new run in another --out."
    content = path.read_bytes()
    try:
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:  # PyTorch doesn't read its own checksums.
            raise zipfile.BadZipFile
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is truncated, damaged or not a checkpoint. {advice}") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"{path} wasn't written by mps-transforms ppo. {advice}")
    version = state.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path} is damaged: its format version is {version!r}. {advice}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this release's {FORMAT_VERSION}. "
            "Upgrade mps-transforms."
        )
    for name, kind in (_ENTRIES | ({"metrics": list} if version == 1 else {})).items():
        if not isinstance(state.get(name), kind):
            raise ValueError(f"{path} is damaged: it has no '{name}'. {advice}")
    if unknown := sorted(state["settings"].keys() - dataclasses.asdict(Settings()).keys()):
        raise ValueError(f"{path} has the settings {unknown}, which this release lacks. Upgrade mps-transforms.")
    usual = Settings()
    for name in ("env", "env_args"):
        if not isinstance(state["settings"].get(name, value := getattr(usual, name)), type(value)):
            raise ValueError(f"{path} is damaged: its setting '{name}' is no {type(value).__name__}. {advice}")
    if not all(isinstance(each, torch.Tensor) and each.isfinite().all() for each in state["actor"].values()):
        raise ValueError(f"{path} is damaged: its actor has weights that are NaN or infinite. {advice}")
    return state
