"""TorchRL on Apple Silicon in one line: `env = mps_ready(env)`."""

from ._buffers.ready_buffer import ready_buffer
from ._builder.mps_ready import mps_ready
from ._builder.ready_env import ReadyEnv
from ._collector.make_collector import make_collector
from ._diagnosis.diagnose import diagnose
from ._diagnosis.watch import watch_transfers
from ._switch.install import install
from ._switch.install import load_ipython_extension as load_ipython_extension
from ._switch.install import unload_ipython_extension as unload_ipython_extension
from ._transforms.casts import KeyedDeviceCast, SafeDeviceCast
from ._transforms.norm import ObservationNorm

__all__ = [
    "KeyedDeviceCast",
    "ObservationNorm",
    "ReadyEnv",
    "SafeDeviceCast",
    "diagnose",
    "install",
    "make_collector",
    "mps_ready",
    "ready_buffer",
    "watch_transfers",
]
