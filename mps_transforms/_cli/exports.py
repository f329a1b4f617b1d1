"""Writing an exported policy to a file."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import torch
from torch.export import ExportedProgram

from .arguments import writable


def check_target(path: Path) -> Path:
    """`path`, if a program can be written there."""
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise ValueError(f"--export writes a .pt2 or an .onnx file, and {path.name!r} is neither. Try policy.pt2.")
    if path.suffix.lower() == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise ImportError("An .onnx file needs ONNX Script. Run: pip install onnxscript")
    return writable(path, "--export")


def write(program: ExportedProgram, path: Path) -> None:
    """Save `program` in the format that the suffix of `path` names."""
    if path.suffix.lower() == ".pt2":
        torch.export.save(program, path)
    else:
        names = ["action", "next_memory"] if "memory" in program.example_inputs[1] else ["action"]
        torch.onnx.export(program, f=path, output_names=names, external_data=False, verbose=False)
