"""Modules that have moved or gone since a release. Users' pickles still name them, and must go on loading."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

_MOVED = {  # For each old module, each class or function that a pickle can name, and where that is now.
    "_buffers.route": {"Route": "_buffers.sample_path.SamplePath"},
    "_builder.info": {"InfoReader": "_simulators.info.InfoReader"},
    "_builder.spaces": {"_shifted": "_simulators.spaces._shifted"},
    "_builder.vector_envs": {"ResetOnRequest": "_simulators.vector_envs.ResetOnRequest"},
    "_transforms.moments": {"Moments": "_transforms.stats.Moments"},
    "_transforms.tally": {"Tally": "_transforms.old_norms.Tally"},
}


def register_old_modules() -> None:
    """Put an empty module under each old name. It imports the new module only when a pickle asks for a name in it."""
    for name, members in _MOVED.items():
        module = types.ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, members)
        sys.modules[module.__name__] = module


def _find(members: dict[str, str], name: str) -> Any:
    if name not in members:
        raise AttributeError(name)
    module, _, new_name = members[name].rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), new_name)
