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
from torchrl.envs import EnvBase, StepCounter, set_exploration_type

from .. import _upstream
from .._objects.code import has_device_tensor
from .._objects.copies import ThreadCopy, needs_a_copy
from .._simulators.processes import fast_cores
from .._transfer.action_specs import synced_specs_of
from .._transfer.devices import CPU
from .._transfer.paths import path_of
from .._transfer.simulator_side import data_device_of
from .._transfer.trees import spec_keys
from .._transfer.users_code import is_stock
from .._transforms import running
from .acting_env import ActingEnv
from .base import END, CurrentCollector
from .delivery import Delivery
from .lean import loop
from .lean.loop import Columns
from .lean.plan import Plan, Planner, describe, plan
from .lean.values import Unsupported, Values, leaves_of, tensordict_of, to_leaves, to_values
from .offload import Offload
from .policy import RandomActor, explaining, output_keys

# What a collector's own arguments have to say about the lean path.


_NEED_TORCHRLS_LOOP = ("compile_policy", "cudagraph_policy", "compact_obs", "interruptor", "preemptive_threshold")


def obstacle(options: dict[str, Any], lean: bool | None, acts_on: torch.device) -> Unsupported | None:
    """The argument that keeps a collector off the lean path, if one does."""
    if lean is False:
        return Unsupported("of lean=False")
    if acts_on != CPU:
        return Unsupported("the actor is on the device")
    if options.get("replay_buffer") is not None and not options.get("extend_buffer", True):
        return Unsupported("of extend_buffer=False")
    return next((Unsupported(f"of {name}=") for name in _NEED_TORCHRLS_LOOP if options.get(name)), None)


def insisting(found: Plan | Unsupported, lean: bool | None) -> Plan | Unsupported:
    """`found`, unless it is a reason against the path that `lean=True` insists on."""
    if lean and isinstance(found, Unsupported):
        raise ValueError(f"lean=True can't be kept, because {found}. Leave lean out, and TorchRL's loop runs.")
    return found


_Result = TypeVar("_Result")


class LocalCollector(CurrentCollector, Collector):
    """Collects from `env` with `policy`: on the CPU by `offload` or, without one, where it is."""

    pre_collect_hook: Callable[[], None] | None
    _carrier: TensorDictBase
    _is_iterating = False
    _revisions: Sequence[int] = ()

    def __init__(
        self, env: ActingEnv, policy: Any, offload: Offload | None, lean: bool | None = None, **kwargs: Any
    ) -> None:
        self._acting_env, self._offload, self._lean = env, offload, lean
        self._obstacle = obstacle(kwargs, lean, env.transform.cast.device)
        self._undo: list[Callable[[], Any]] = []
        self._cut_short, self._planner = False, Planner()
        self._copy: ThreadCopy | None = None  # Once it collects in the background.
        self._updated_copy: Callable[[], Any] | None = None
        _limit_episodes(env, kwargs.pop("max_frames_per_traj", None))
        self._adds_steps = env.transform.cast.device != CPU and _adds_each_step(kwargs)
        if self._adds_steps:  # They come down as one batch, and are added one by one from there.
            self._ignore_rb = kwargs["extend_buffer"] = True
        self.policy = policy = RandomActor(env) if policy is None else policy
        self._act(functools.partial(self._set_up, policy, kwargs))
        if lean:
            self._plan()

    def _set_up(self, policy: Any, kwargs: dict[str, Any]) -> None:
        self._undo.append(functools.partial(self._show, policy))
        self._acting, self._outputs = self._acting_policy(), output_keys(policy)
        super().__init__(self._acting_env, self._acting, **kwargs | {"no_cuda_sync": True})
        self._revisions = running.revisions(list(self._acting_env.transform))

    def _acting_policy(self) -> Any:
        """The policy where it acts, with the masks and bounds of this moment, until `_settle`."""
        if self._updated_copy is not None or _upstream.background_job():
            return self.policy if self._updated_copy is None else self._updated_copy()
        synced_specs = synced_specs_of(self._acting_env)
        synced_specs.add_copies_in(self.policy, self._acting_env)
        synced_specs.sync()
        self._undo.append(self._give_back)
        if self._offload is not None:
            with self._weight_update_lock:
                self._offload.to_cpu(self.policy)
        return self.policy

    def _give_back(self) -> None:
        synced_specs = self._acting_env.transform.cast.synced_specs
        synced_specs.sync(on_device=False)
        if self._offload is not None:
            with self._weight_update_lock:
                self._offload.restore()
        synced_specs.mark_as_synced()
        synced_specs.sync()

    def _show(self, policy: Any) -> None:
        """Whatever a user can reach from here is the policy, on its own device."""
        self.policy = policy
        self.policy_weights = TensorDict.from_module(policy).data if isinstance(policy, nn.Module) else TensorDict()

    def _act(self, work: Callable[[], _Result]) -> _Result:
        """Do `work` with the env's transforms, and undo what it notes in `_undo`, wherever it is interrupted."""
        self._settle()
        try:
            try:
                self._undo.append(self._acting_env.give_back)
                self._acting_env.borrow()
                self._undo.append(functools.partial(setattr, self, "env", getattr(self, "env", self._acting_env)))
                self.env = self._acting_env  # Between batches it may be the env that the program gave.
                with explaining(self.policy, self._acting_env, is_offloaded=self._offload is not None):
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
        batch, delivery = self._act(self._collect), self.postproc
        is_the_programs = batch is not None and not self._is_iterating and isinstance(delivery, Delivery)
        return delivery.send(batch) if is_the_programs else batch

    def _collect(self) -> TensorDictBase:
        self._take_policy()
        self._hold_statistics()
        with set_exploration_type(self.exploration_type):
            found = self._plan()
        if isinstance(found, Plan):
            return self._lean_rollout(found)
        self._undo.append(functools.partial(setattr, self, "pre_collect_hook", self.pre_collect_hook))
        self.pre_collect_hook = None
        return super().rollout()

    def _hold_statistics(self) -> None:
        transforms = list(self._acting_env.transform)
        self._undo.append(functools.partial(running.release, transforms))
        running.hold(transforms)
        if (revisions := running.revisions(transforms)) != self._revisions:
            running.normalise_again(self._carrier, transforms)
            self._revisions = revisions

    def _plan(self) -> Plan | Unsupported:
        return insisting(self._own_obstacle() or self._planner.plan(self._acting_env, self._wrapped_policy), self._lean)

    def _own_obstacle(self) -> Unsupported | None:
        return self._obstacle if is_stock(self) else Unsupported("a method of the collector has been replaced")

    @torch.no_grad()
    def _lean_rollout(self, plan: Plan) -> TensorDictBase:
        """What TorchRL's `rollout` does around its loop, around the lean one."""
        if self.reset_at_each_iter:
            _upstream.reset_for_batch(self)
        if plan.parts.helpers:  # PyTorch's threads spin between operations, and would take the helpers' cores.
            self._undo.append(functools.partial(torch.set_num_threads, torch.get_num_threads()))
            free_cores = max(1, fast_cores() - plan.parts.helpers)
            torch.set_num_threads(min(torch.get_num_threads(), free_cores))

        follow_specs, lock = self.env.transform.cast.synced_specs.step_sync(), self._weight_update_lock

        def act(now: Values) -> Values:
            if self._should_use_random_frames():
                return now | to_values(leaves_of(self.env.rand_action()))
            follow_specs()
            with lock:  # A weight receiver's thread holds it while it writes.
                return plan.policy(now)

        columns = Columns(self.env.batch_size, self._final_rollout if self._use_buffers else None)
        start, new_ids = to_values(leaves_of(self._carrier)), loop.id_source(*_upstream.trajectory_counter(self))
        with set_exploration_type(self.exploration_type):
            following = loop.run(plan.env, start, self.frames_per_batch, act, new_ids, columns)
        self._carrier = tensordict_of(to_leaves(following), self.env.batch_size)
        batch = columns.write()
        self._record_stepped_frames(batch.numel())
        return self._maybe_set_truncated(batch if self.replay_buffer is not None else batch.refine_names(..., "time"))

    def path(self) -> str:
        policy = None if isinstance(self.policy, RandomActor) else self.policy
        return describe(self._own_obstacle() or plan(self._acting_env, policy))

    def _take_policy(self) -> None:
        policy, outputs = self.policy, output_keys(self.policy)
        if (acting := self._acting_policy()) is not self._acting or outputs != self._outputs:
            self._undo.insert(0, functools.partial(self._show, policy))  # So that it follows the offload's end.
            _upstream.set_policy(self, acting)
            if outputs != self._outputs:
                _upstream.lay_out_batch(self)
            self._acting, self._outputs = acting, outputs

    def _publish(self) -> None:
        if self._copy is not None:
            synced_specs_of(self._acting_env).sync()
            self._updated_copy = functools.cache(self._copy.read(self.policy))

    def start(self) -> None:
        """Fill the replay buffer from a thread. A policy on the device reaches it by `update_policy_weights_()`."""
        if self._copy is None and self.replay_buffer is not None and not self._background_uses_device():
            self._copy = ThreadCopy(self._acting_env) if needs_a_copy(self.policy) else None
            self._publish()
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
            try:
                self._is_iterating = True
                batch = next(batches, END)
            finally:
                self._is_iterating = False
            if batch is not END and self._adds_steps:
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
        dropped = dict.fromkeys(("_acting", "_batches", "_copy", "_updated_copy"))
        return _upstream.without_policy(self) | dropped | {"_undo": []}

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
        acts_there = self._offload is None and has_device_tensor(self.policy)
        return acts_there or env.transform.cast.device != CPU or data_device_of(env.base_env) != CPU


def _adds_each_step(kwargs: dict[str, Any]) -> bool:
    by_trajectory = "trajs_per_batch" in kwargs or kwargs.get("replay_write_mode") == "trajectory"
    return "replay_buffer" in kwargs and not kwargs.get("extend_buffer", True) and not by_trajectory


def _counters_in(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not name.endswith("_state_dict")}


def counts_steps(env: EnvBase) -> bool:
    """Whether `env` has a step count, with which `max_frames_per_traj` would conflict."""
    return any("step_count" in path_of(key) for key in spec_keys(env.observation_spec))


def _limit_episodes(env: ActingEnv, max_frames: int | None) -> None:
    """TorchRL would wrap the env in another, which puts the counter after the cast."""
    if max_frames is not None and max_frames > 0:
        if counts_steps(env):
            raise ValueError("The env already counts steps. Use StepCounter(max_steps=n), not max_frames_per_traj.")
        env.append_transform(StepCounter(max_steps=max_frames))
