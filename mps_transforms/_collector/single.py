"""The one rollout: TorchRL's `Collector`, acting with a policy that is always current. Workers run it too."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import StepCounter, set_exploration_type

from .. import _upstream
from .._acting.acting_env import ActingEnv
from .._acting.actor import Actor, uses_device
from .._acting.shipping import Relay
from .._lean import loop
from .._lean.columns import Columns
from .._lean.plan import Plan, describe, plan
from .._lean.steps import Step
from .._lean.values import Unsupported, Values, leaves_of, tensordict_of, to_leaves, to_values
from .._transfer.devices import CPU
from .._transfer.simulator_side import home_of
from .._transfer.trees import path_of, spec_keys
from .base import END, CurrentCollector
from .choice import insisting, obstacle
from .policy import RandomActor, naming_act_on, output_keys

_Result = TypeVar("_Result")


class LocalCollector(CurrentCollector, Collector):
    """Collects from `env` with `actor`'s copy of `policy` or, without an actor, with `policy` itself."""

    pre_collect_hook: Callable[[], None] | None
    _carrier: TensorDictBase

    def __init__(
        self, env: ActingEnv, policy: Any, actor: Actor | None, lean: bool | None = None, **kwargs: Any
    ) -> None:
        self._acting_env, self._actor, self._lean = env, actor, lean
        self._obstacle = obstacle(kwargs, lean, env.transform.cast.device)
        self._undo: list[Callable[[], Any]] = []
        self._cut_short = False
        self._relay: Relay | None = None  # Once it collects in the background.
        _limit_episodes(env, kwargs.pop("max_frames_per_traj", None))
        self._adds_steps = env.transform.cast.device != CPU and _adds_each_step(kwargs)
        if self._adds_steps:  # They come down as one batch, and are added one by one from there.
            self._ignore_rb = kwargs["extend_buffer"] = True
        self.policy = policy = RandomActor(env) if policy is None else policy
        self._act(functools.partial(self._set_up, policy, kwargs))
        if lean:
            self._plan()

    def _set_up(self, policy: Any, kwargs: dict[str, Any]) -> None:
        self._acting, self._outputs = self._fresh_copy(), output_keys(policy)
        super().__init__(self._acting_env, self._acting, **kwargs | {"no_cuda_sync": True})
        self._show(policy)

    def _fresh_copy(self) -> Any:
        if self._relay is not None:
            return self._relay.latest()
        if self._actor is None:
            return self.policy
        self._undo.append(self._actor.give_back)
        return self._actor.refresh(self.policy)

    def _show(self, policy: Any) -> None:
        """Whatever a user can reach from here is the policy, not the copy."""
        self.policy = policy
        self.policy_weights = TensorDict.from_module(policy).data if isinstance(policy, nn.Module) else TensorDict()

    def _act(self, work: Callable[[], _Result]) -> _Result:
        """Do `work` with the env's transforms, and undo what it notes in `_undo`, wherever it is interrupted."""
        self._settle()
        try:
            try:
                self._undo.append(self._acting_env.give_back)
                self._acting_env.borrow()
                with naming_act_on(self._actor is not None):
                    return work()
            finally:
                self._settle()
        finally:
            self._settle()  # For an interruption of the first.

    def _settle(self) -> None:
        with contextlib.ExitStack() as undoing:  # Each of them can be repeated.
            for undo in self._undo:
                undoing.callback(undo)
        self._undo.clear()

    def rollout(self) -> TensorDictBase:
        self._settle()
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()  # First, because it may change the policy.
        return self._act(self._collect)

    def _collect(self) -> TensorDictBase:
        self._take_policy()
        if isinstance(found := self._plan(), Plan):
            return self._lean_rollout(found)
        self._undo.append(functools.partial(setattr, self, "pre_collect_hook", self.pre_collect_hook))
        self.pre_collect_hook = None
        return super().rollout()

    def _plan(self) -> Plan | Unsupported:
        found = self._obstacle or plan(self.env, self._wrapped_policy, self._policy_output_keys, self.frames_per_batch)
        return insisting(found, self._lean)

    @torch.no_grad()
    def _lean_rollout(self, plan: Plan) -> TensorDictBase:
        """What TorchRL's `rollout` does around its loop, around the lean one."""
        if self.reset_at_each_iter:
            _upstream.reset_for_batch(self)

        def at_random(now: Values) -> Values:
            return now | to_values(leaves_of(self.env.rand_action()))

        def actor() -> Sequence[Step]:
            return [at_random] if self._should_use_random_frames() else plan.policy

        columns = Columns(plan.env.shape, self._final_rollout if self._use_buffers else None)
        with set_exploration_type(self.exploration_type):
            start, new_ids = to_values(leaves_of(self._carrier)), loop.id_source(*_upstream.trajectory_counter(self))
            following = loop.run(plan, start, self.frames_per_batch, actor, new_ids, columns)
        self._carrier = tensordict_of(to_leaves(following), plan.env.shape)
        batch = columns.write()
        self._record_stepped_frames(batch.numel())
        return self._maybe_set_truncated(batch if self.replay_buffer is not None else batch.refine_names(..., "time"))

    def path(self) -> str:
        return describe(self._obstacle or plan(self.env, None, self._policy_output_keys, 1))

    def _take_policy(self) -> None:
        policy, acting = self.policy, self._fresh_copy()
        outputs = output_keys(policy)
        if acting is not self._acting or outputs != self._outputs:
            self._undo.append(functools.partial(self._show, policy))
            _upstream.set_policy(self, acting)
            if outputs != self._outputs:
                _upstream.lay_out_batch(self)
            self._acting, self._outputs = acting, outputs

    def _publish(self) -> None:
        if self._relay is not None:
            self._relay.post(self.policy)

    def start(self) -> None:
        """Fill the replay buffer from a thread. A policy on the device reaches it by `update_policy_weights_()`."""
        if self._relay is None and self.replay_buffer is not None and not self._background_uses_device():
            self._relay = Relay(self.policy) if uses_device(self.policy) else None
            self._act(self._take_policy)
        super().start()

    def iterator(self) -> Iterator[TensorDictBase | None]:
        if self.closed and self._frames < self.total_frames:
            raise RuntimeError("This collector has been shut down. Make a new one with make_collector.")
        if self._cut_short:  # Frames were lost, and the simulator may be a step ahead of the last observation.
            self._act(functools.partial(_upstream.start_episodes, self))
        batches = super().iterator()
        while True:
            self._cut_short = True
            if (batch := next(batches, END)) is not END and self._adds_steps:
                _upstream.add_steps(self, batch)
                batch = None
            self._cut_short = False
            if batch is END:
                return
            yield batch
            del batch  # It needn't take memory beside the next one.

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        self._act(functools.partial(super().reset, index, **kwargs))

    def getattr_policy(self, attr: str) -> Any:
        return getattr(self.policy, attr) if hasattr(self.policy, attr) else super().getattr_policy(attr)

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Stop collecting, and close the env unless another collector is using it."""
        super().shutdown(timeout, close_env=False, raise_on_error=raise_on_error)
        self._batches = None
        self._acting_env.release(close_env)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return _upstream.without_policy(self) | {"_acting": None, "_batches": None, "_undo": [], "_relay": None}

    def _policies(self) -> list[Any]:
        return [self.policy]

    def _envs(self) -> list[ActingEnv]:
        return [self._acting_env]

    def _counters(self) -> dict[str, Any]:
        return _counters_in(Collector.state_dict(self))

    def _load_counters(self, state: dict[str, Any]) -> None:
        Collector.load_state_dict(self, _counters_in(state), strict=False)

    def _count_update(self, workers: Sequence[int]) -> None:
        self.increment_version()

    def _background_uses_device(self) -> bool:
        env = self._acting_env
        acts_there = self._actor is None and uses_device(self.policy)
        return acts_there or env.transform.cast.device != CPU or home_of(env.base_env) != CPU


def _adds_each_step(kwargs: dict[str, Any]) -> bool:
    by_trajectory = "trajs_per_batch" in kwargs or kwargs.get("replay_write_mode") == "trajectory"
    return "replay_buffer" in kwargs and not kwargs.get("extend_buffer", True) and not by_trajectory


def _counters_in(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not name.endswith("_state_dict")}


def _limit_episodes(env: ActingEnv, max_frames: int | None) -> None:
    """TorchRL would wrap the env in another, which puts the counter after the cast."""
    if max_frames is not None and max_frames > 0:
        if any("step_count" in path_of(key) for key in spec_keys(env.observation_spec)):
            raise ValueError("The env already counts steps. Use StepCounter(max_steps=n), not max_frames_per_traj.")
        env.append_transform(StepCounter(max_steps=max_frames))
