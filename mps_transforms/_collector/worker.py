"""The worker's side: it builds its env and its actor on the CPU, and takes updates from the parent."""

from __future__ import annotations

import contextlib
import io
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, Hash, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._builder.adoption import duplicate
from .._builder.mps_ready import mps_ready
from .._builder.ready_env import ReadyEnv
from .._builder.simulator import OnHost, batch_recipe, in_worker, make_env, unwrap
from .._builder.state import load_state, state_of
from .._transfer.devices import CPU, is_on_device
from .acting_env import split_at_cast
from .policy import RandomActor

UPDATE_FILE = "update.pt"


def weights_of(policy: Any) -> dict[str, Tensor]:
    """The parameters and buffers of `policy`, which is what workers follow."""
    if not isinstance(policy, nn.Module):
        return {}
    return {name: tensor.detach() for name, tensor in (*policy.named_parameters(), *policy.named_buffers())}


def statistics_of(transforms: list[Transform]) -> list[dict[str, Any]]:
    """The state of each transform that has any."""
    return [state_of(transform) for transform in _stateful(transforms)]


def _stateful(transforms: list[Transform]) -> list[Transform]:
    return [t for t in transforms if state_of(t) and not isinstance(t, Hash)]  # A Hash can't load its own state.


class Update(NamedTuple):
    """What a worker follows."""

    weights: dict[str, Tensor]
    version: int
    statistics: list[dict[str, Any]]
    revision: int  # Of the statistics, which a worker takes only when they have changed.


@dataclass
class Recipe:
    """All that a worker needs, already pickled, so that it holds nothing of the device and also suits `fork`."""

    env: bytes
    policy: bytes
    statistics: list[dict[str, Any]]
    seed: int
    folder: Path | None = None

    def __call__(self) -> Recipe:
        return self  # TorchRL passes on any callable as a worker's env function.


def pickled_env(env: EnvBase, function: Callable[[], Any] | None) -> bytes:
    """A pickled function that builds `env` again: the user's own if there is one."""
    if function is not None:
        return dumps(OnHost(function), "env function")
    simulator, _ = unwrap(env)
    try:
        source = batch_recipe(simulator) if isinstance(simulator, BatchedEnvBase) else simulator
        make_simulator = dumps(source, "simulator")
    except ValueError:
        if not isinstance(env, ReadyEnv) or env._source is None:
            raise
        make_simulator = dumps(env._source, "env function")
    transforms = [duplicate(transform) for transform in split_at_cast(env)[0]]

    def build() -> EnvBase:
        _upstream.renew_counters(transforms)
        return mps_ready(unwrap(make_env(cloudpickle.loads(make_simulator)))[0], *transforms, device=CPU)

    return dumps(OnHost(build), "env's stack")


def dumps(value: Any, what: str) -> bytes:
    """`value` pickled for a worker."""
    try:
        _HostPickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise ValueError(
            f"The {what} can't be sent to a worker: {error}. Keep device tensors out of closures, and open files and "
            "locks out altogether; give make_collector a function that builds the env; or use act_on='device'."
        ) from error
    return file.getvalue()


class _HostPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and is_on_device(value):
            raise ValueError(f"it refers to a tensor on {value.device}")
        return super().reducer_override(value)


class WorkerCollector(Collector):
    """The stock collector that runs in a worker, given a `Recipe` in place of an env function."""

    def __init__(self, make_recipe: Callable[[], Recipe], **kwargs: Any) -> None:
        self._recipe = recipe = make_recipe()
        self._update_seen: bytes | None = None
        self._revision: int | None = None
        with self._reporting(kwargs["worker_idx"]):
            token = in_worker.set(True)
            try:
                env = mps_ready(cloudpickle.loads(recipe.env)(), device=CPU, keys=[])
            finally:
                in_worker.reset(token)
            self._followed = _stateful(split_at_cast(env)[0])
            self._actor = cloudpickle.loads(recipe.policy)
            self.follow(Update({}, 0, recipe.statistics, 0))
            env.set_seed(recipe.seed)
            _seed_generators(recipe.seed)
            actor = RandomActor(env) if self._actor is None else self._actor
            kwargs.update(policy=actor, policy_factory=None, no_cuda_sync=True)
            super().__init__(env, **kwargs)

    @contextlib.contextmanager
    def _reporting(self, index: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            report = f"Collector worker {index} failed:\n\n{traceback.format_exc()}"
            if self._recipe.folder is not None:  # Ray carries an exception to the parent; a process, an exit code.
                (self._recipe.folder / f"{index}.error").write_text(report)
            raise RuntimeError(report) from error

    def follow(self, update: Update) -> None:
        """Take the parent's weights, and its statistics if they have changed."""
        own = weights_of(self._actor)
        for name, value in update.weights.items():
            own[name].copy_(value)
        if getattr(self, "policy_version_tracker", None) is not None:
            self.policy_version_tracker.version = update.version
        if update.revision != self._revision:
            self._revision = update.revision
            for transform, state in zip(self._followed, update.statistics, strict=True):
                if type(transform).load_state_dict is nn.Module.load_state_dict:
                    load_state(transform, state)
                else:
                    transform.load_state_dict(state)

    def rollout(self) -> TensorDictBase:
        with self._reporting(self.worker_idx):
            if self._recipe.folder is not None:
                self._read_update(self._recipe.folder / UPDATE_FILE)
            return super().rollout()

    def _read_update(self, path: Path) -> None:
        with path.open("rb") as file:
            serial = file.readline()
            if serial != self._update_seen:
                self._update_seen = serial
                self.follow(cloudpickle.load(file))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        _seed_generators(seed)
        return super().set_seed(seed, static_seed)


def _seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # Not torch.manual_seed, which starts up the device to seed it too.
    np.random.seed(seed % 2**32)
