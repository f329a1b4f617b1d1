"""Modules that have moved or gone since a release. Users' pickles still name them, and must go on loading."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

# For each old module: each class or function that a pickle can name, and where that is now.
MOVED = {
    "_buffers.edits": {"Edits": "_buffers.sample_path.Edits"},
    "_buffers.ready": {"_blank": "_buffers.ready_buffer._blank"},
    "_buffers.route": {"Route": "_buffers.sample_path.SamplePath"},
    "_builder": {},  # Importing a module imports its package first.
    "_builder.info": {"InfoReader": "_simulators.info.InfoReader"},
    "_builder.pipeline": {"Pipeline": "_envs.pipeline.Pipeline"},
    "_builder.ready_env": {"ReadyEnv": "_envs.ready_env.ReadyEnv"},
    "_builder.simulator": {
        "make_batch": "_envs.simulator.make_batch",
        "make_env": "_envs.simulator.make_env",
        "OnHost": "_envs.simulator.OnCPU",
        "OnCPU": "_envs.simulator.OnCPU",
        "_Member": "_envs.simulator._Member",
    },
    "_builder.spaces": {"_shifted": "_simulators.spaces._shifted"},
    "_builder.stepping": {"CastEnv": "_envs.stepping.CastEnv"},
    "_builder.vector_envs": {"ResetOnRequest": "_simulators.vector_envs.ResetOnRequest"},
    "_transforms.moments": {"Moments": "_transforms.stats.Moments"},
    "_transforms.tally": {"Tally": "_transforms.old_norms.Tally"},
}


def register_old_modules() -> None:
    """Put an empty module under each old name. It imports the new module only when a pickle asks for a name in it."""
    for name, members in MOVED.items():
        module = types.ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, members)
        sys.modules[module.__name__] = module


def _find(members: dict[str, str], name: str) -> Any:
    if name not in members:
        raise AttributeError(name)
    module, _, new_name = members[name].rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), new_name)
