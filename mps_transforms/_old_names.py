"""Keeps users' pickles from earlier releases loading, after the modules that they name have moved or gone.

The package calls `register_old_modules` when it is imported.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

# For each old module: the classes and functions that a pickle can name in it, each with its current dotted path.
# All paths are relative to the package.
MOVED = {
    "_buffers.edits": {"Edits": "_buffers.sample_path.Edits"},
    "_buffers.ready": {"_blank": "_buffers.ready_buffer._blank"},
    "_buffers.route": {"Route": "_buffers.sample_path.SamplePath"},
    "_builder": {},  # The parent package of the modules below, which must be importable too.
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
    "_ppo.actions": {name: f"_ppo.networks.{name}" for name in ("Continuous", "Discrete")},
    "_ppo.encoders": {name: f"_ppo.networks.{name}" for name in ("Convolutions", "Encoded", "Flat")},
    "_ppo.evaluation": {"Likeliest": "_ppo.load_policy.Likeliest"},
    "_switch.bridge": {"Bridge": "_switch.proxy.Bridge"},
    "_switch.face": {"with_face": "_switch.proxy.make_proxy"},
    "_switch.stock_envs": {"_with_narrow_output": "_switch.envs._with_narrow_output"},
    "_transforms.moments": {"Moments": "_transforms.stats.Moments"},
    "_transforms.tally": {"Tally": "_transforms.old_norms.Tally"},
}


def register_old_modules() -> None:
    """Put a stub in `sys.modules` for each old module. A stub imports nothing until a pickle asks it for a name."""
    for old_module, new_paths in MOVED.items():
        module = types.ModuleType(f"{__package__}.{old_module}")
        vars(module)["__getattr__"] = functools.partial(_import_moved_name, new_paths)
        sys.modules[module.__name__] = module


def _import_moved_name(new_paths: dict[str, str], old_name: str) -> Any:
    if old_name not in new_paths:
        raise AttributeError(old_name)
    new_module, _, new_name = new_paths[old_name].rpartition(".")
    module = importlib.import_module(f"{__package__}.{new_module}")
    return getattr(module, new_name)
