"""Turns on the hooks of `mps_transforms.install()` in a child process of a program that has them.

The parent puts this folder first on `PYTHONPATH`, and Python imports the first `sitecustomize` that it finds.
"""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

# This file hides any `sitecustomize` that the user or the system has, so run that one too.
hidden_spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
if hidden_spec is not None and hidden_spec.loader is not None:
    hidden_module = importlib.util.module_from_spec(hidden_spec)
    sys.modules["sitecustomize"] = hidden_module
    hidden_spec.loader.exec_module(hidden_module)

# The child may be another Python, which is too old for the package or doesn't have it.
if sys.version_info >= (3, 11) and importlib.util.find_spec("mps_transforms") is not None:
    importlib.import_module("mps_transforms._switch.start").start_in_child_process()
