"""TorchRL's single-process `Collector`, acting with a policy that is always current."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import Collector

from .. import _upstream
from .._builder.state import portable
from .._transfer.devices import CPU
from .._transforms.simulator_side import home_of
from .acting_env import ActingEnv
from .mirror import Mirror, refuse_background
from .policy import RandomActor, naming_act_on


class LocalCollector(Collector):
    """Collects from `env` with `mirror`'s actor or, without a mirror, with `policy` itself."""

    pre_collect_hook: Callable[[], None] | None

    def __init__(self, env: ActingEnv, policy: Any, mirror: Mirror | None = None, **kwargs: Any) -> None:
        self._acting_env, self._mirror = env, mirror or Mirror(None)
        self._user_policy = policy
        actor = mirror.actor if mirror else policy
        with self._acting():
            super().__init__(env, RandomActor(env) if actor is None else actor, **kwargs)
        self._done_keys = self.env.done_keys

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        with self._acting_env.borrowing(), naming_act_on(self._mirror.policy is not None):
            yield
        self._mirror.push()

    def rollout(self) -> TensorDictBase:
        if (hook := self.pre_collect_hook) is not None:
            hook()  # First, because it may change the policy.
        self._mirror.pull()
        self.pre_collect_hook = None
        try:
            with self._acting(), _gc_paused():
                return super().rollout()
        finally:
            self.pre_collect_hook = hook

    def _update_traj_ids(self, env_output: TensorDictBase) -> None:
        outcome = env_output.get("next")
        flags = [outcome.get(key) for key in self._done_keys]
        if not any(flag.item() if flag.numel() == 1 else flag.any() for flag in flags):
            return
        if self.n_env == 1:
            _upstream.start_trajectory(self)
        else:
            super()._update_traj_ids(env_output)

    def next(self) -> TensorDictBase | None:
        return _upstream.next_batch(self)

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        with self._acting_env.borrowing():
            super().reset(index, **kwargs)

    def update_policy_weights_(self, *args: Any, **kwargs: Any) -> None:
        """Not needed, since every batch starts with current weights. Weights given here go into the policy."""
        if any(value is not None and value is not self._user_policy for value in (*args, *kwargs.values())):
            self._mirror.pull()
            super().update_policy_weights_(*args, **kwargs)
            self._mirror.push()
        else:
            self.increment_version()

    def state_dict(self) -> dict[str, Any]:
        """The current weights, statistics and counters, on the CPU."""
        self._mirror.pull()
        return portable(super().state_dict() | {"env_state_dict": self._acting_env.state_dict()})

    def load_state_dict(self, state_dict: dict[str, Any], **kwargs: Any) -> None:
        """Load weights into the policy, statistics into the env, and the counters."""
        self._mirror.pull()
        if not isinstance(self._user_policy, nn.Module):
            kwargs.setdefault("strict", False)
        super().load_state_dict(state_dict, **kwargs)
        self._mirror.push()

    def start(self) -> None:
        env = self._acting_env
        refuse_background(self._mirror.is_copy or env._cast.device != CPU or home_of(env.base_env) != CPU)
        super().start()

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Stop collecting, and close the env unless another collector is using it."""
        super().shutdown(timeout, close_env=False, raise_on_error=raise_on_error)
        self._acting_env.release(close_env)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.shutdown(close_env=False)  # The env outlives a collector that is merely replaced.


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """A batch's steps all live until it is stacked, so looking for cycles among them only costs time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
