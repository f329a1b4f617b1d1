"""TorchRL on Apple Silicon: `mps-transforms run script.py`, or `env = mps_ready(env)`."""

import importlib
from typing import TYPE_CHECKING, Any

from ._old_names import register_old_modules

if TYPE_CHECKING:
    from ._buffers.ready_buffer import ready_buffer
    from ._collectors.make_collector import make_collector
    from ._diagnosis.diagnose import diagnose
    from ._diagnosis.watch import watch_transfers
    from ._envs.mps_ready import mps_ready
    from ._envs.ready_env import ReadyEnv
    from ._export.export_policy import export_policy
    from ._ppo.load_policy import load_policy
    from ._switch.install import install
    from ._transforms.casts import KeyedDeviceCast, SafeDeviceCast
    from ._transforms.norm import ObservationNorm

__all__ = [
    "KeyedDeviceCast",
    "ObservationNorm",
    "ReadyEnv",
    "SafeDeviceCast",
    "diagnose",
    "export_policy",
    "install",
    "load_policy",
    "make_collector",
    "mps_ready",
    "ready_buffer",
    "watch_transfers",
]

_HOMES = {
    "KeyedDeviceCast": "_transforms.casts",
    "ObservationNorm": "_transforms.norm",
    "ReadyEnv": "_envs.ready_env",
    "SafeDeviceCast": "_transforms.casts",
    "diagnose": "_diagnosis.diagnose",
    "export_policy": "_export.export_policy",
    "install": "_switch.install",
    "load_policy": "_ppo.load_policy",
    "make_collector": "_collectors.make_collector",
    "mps_ready": "_envs.mps_ready",
    "ready_buffer": "_buffers.ready_buffer",
    "watch_transfers": "_diagnosis.watch",
    "load_ipython_extension": "_switch.notebook",
    "unload_ipython_extension": "_switch.notebook",
}

register_old_modules()


def __getattr__(name: str) -> Any:
    """Names load on first use, so that a program under `run` is the first to import PyTorch, with its own settings."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("torchrl")  # Under `run` this installs the switch, which needs our modules whole.
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
