"""An env that stays stock on `mps`: only its float64 is narrowed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

from .._transfer.devices import is_mps
from .._transfer.layers import StandIn, layers, own_entrances
from .._transfer.narrowing import keep_narrowing, narrowing
from .._transfer.paths import Path
from .._transfer.pytrees import sent, tensors_in
from .._transfer.specs import wide_keys
from .._transfer.tensors import NARROW
from .._transfer.trees import map_spec
from .log import log

_SPECS = [f"full_{part}_spec" for part in ("observation", "reward", "action", "state")]


def narrowed(env: Any) -> Any:
    """`env` itself, with float32 in its specs and its steps from now on, if it is on `mps`."""
    for layer in layers(env) if isinstance(env, EnvBase) else ():
        if is_mps(layer.device) and not isinstance(layer, StandIn):
            log.note_use()
            keep_narrowing(layer, "_step", "_reset", call=_with_narrow_output)
            keep_narrowing(layer, *own_entrances(type(layer)))
            for name in _SPECS if not isinstance(layer, TransformedEnv) and wide_keys(layer) else ():
                setattr(layer, name, narrowing(map_spec, getattr(layer, name), _narrow_spec, layer.device))
    return env


def _narrow_spec(path: Path, leaf: TensorSpec) -> TensorSpec:
    return leaf.to(NARROW[leaf.dtype]) if leaf.dtype in NARROW else leaf


def _with_narrow_output(method: Callable[..., Any], env: EnvBase, *args: Any, **kwargs: Any) -> Any:
    """A simulator that computes in NumPy may leave the move of its output to TorchRL."""
    output = narrowing(method, env, *args, **kwargs)
    leaves = tensors_in(output)
    is_left = any(leaf.dtype in NARROW for leaf in leaves) or all(leaf.is_cpu for leaf in leaves)
    return sent(output, env.device) if is_left and is_mps(env.device) else output
