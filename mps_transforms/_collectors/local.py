"""`LocalCollector`: what `make_collector` returns when there are no workers. Each worker runs one too.

It is TorchRL's `Collector`, with two additions. For each batch the policy is *offloaded*: moved in place to the CPU,
and restored to its device afterwards. And where it can, the *lean path* replaces TorchRL's loop: that is a faster loop
without tensordicts, which gives the same batch. A `Plan` has the functions that the lean path calls, and an
`Unsupported` says why TorchRL's loop must run instead.

A batch changes the user's objects temporarily, and Ctrl-C can arrive at any line. So each such change is made inside
`_run_and_undo`, and only after a function that reverses it has been added to `_undo_steps`.
"""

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
from .lean.loop import BatchWriter
from .lean.plan import Plan, Planner, describe, make_plan
from .lean.values import Unsupported, Values, leaves_of, tensordict_of, to_leaves, to_values
from .offload import Offload
from .policy import RandomActor, explain_policy_errors, output_keys

_Result = TypeVar("_Result")

_OPTIONS_FOR_TORCHRLS_LOOP = (
    "compile_policy",
    "cudagraph_policy",
    "compact_obs",
    "interruptor",
    "preemptive_threshold",
)

# TorchRL derives these attributes from the policy, and some of them can't be pickled.
_POLICY_WRAPPERS = (
    "_orig_policy_ref",
    "_wrapped_policy_uncompiled",
    "_wrapped_policy_maybe_compiled",
    "_policy_w_state_dict",
)


class LocalCollector(CurrentCollector, Collector):
    """Collects in this process, with the policy as it is at the start of each batch.

    Args:
        env: The user's env, wrapped to give its data on the device where the policy acts.
        policy: The user's policy, or `None` for random actions.
        offload: Moves the policy to the CPU and back. With `None`, the policy acts where it is.
        lean: `True` requires the lean path, `False` rules it out, and `None` takes it where it can.
    """

    pre_collect_hook: Callable[[], None] | None
    _carrier: TensorDictBase  # TorchRL's name for the input of the next step, which it keeps between batches.
    _is_iterating = False
    _stats_revisions: Sequence[int] = ()  # Which version of each normaliser's statistics `_carrier` reflects.

    def __init__(
        self, env: ActingEnv, policy: Any, offload: Offload | None, lean: bool | None = None, **kwargs: Any
    ) -> None:
        self._acting_env = env
        self._offload = offload
        self._lean = lean
        self._unsupported_option = unsupported_option(kwargs, lean, env.actor_device)
        self._planner = Planner()
        self._undo_steps: list[Callable[[], Any]] = []
        self._has_unfinished_batch = False
        # A background thread may not use the GPU, so after `start()` it acts with a CPU copy of a GPU policy.
        self._thread_copy: ThreadCopy | None = None
        self._get_thread_policy: Callable[[], Any] | None = None
        _limit_episodes(env, kwargs.pop("max_frames_per_traj", None))
        # Adding GPU frames to a replay buffer one by one would download each. So TorchRL is told to ignore the buffer,
        # and `iterator` adds the frames after the whole batch has been downloaded.
        self._adds_frames_itself = env.actor_device != CPU and _buffer_takes_single_frames(kwargs)
        if self._adds_frames_itself:
            self._ignore_rb = True
            kwargs["extend_buffer"] = True
        self.policy = RandomActor(env) if policy is None else policy
        self._run_and_undo(lambda: self._init_torchrl(kwargs))
        if lean:
            self._plan()  # Raises if the lean path is impossible.

    def _init_torchrl(self, kwargs: dict[str, Any]) -> None:
        """Run TorchRL's constructor. It calls the policy, so that must be prepared as for a batch."""
        self._undo_steps.append(functools.partial(self._expose_policy, self.policy))
        self._installed_policy = self._prepare_policy()  # The object that TorchRL has wrapped, and will call.
        self._installed_outputs = output_keys(self.policy)
        # TorchRL moves no data between devices here, so it has nothing to synchronise.
        super().__init__(self._acting_env, self._installed_policy, **kwargs | {"no_cuda_sync": True})
        self._stats_revisions = running.revisions(list(self._acting_env.transform))

    def iterator(self) -> Iterator[TensorDictBase | None]:
        if self.closed and self._frames < self.total_frames:
            raise RuntimeError("This collector has been shut down. Make a new one with make_collector.")
        if self._has_unfinished_batch:  # An error has lost frames, so the trajectories under way would have a gap.
            self._run_and_undo(self._start_new_episodes)
        batches = super().iterator()
        while True:
            self._has_unfinished_batch = True
            try:
                self._is_iterating = True
                batch = next(batches, END)
            finally:
                self._is_iterating = False
            if batch is not END and self._adds_frames_itself:
                self._add_frames_to_buffer(batch)
                batch = None
            self._has_unfinished_batch = False
            if batch is END:
                return
            yield batch
            del batch  # Free its memory before the next batch is collected.

    def _start_new_episodes(self) -> None:
        """Reset the env. The public `reset` builds on the last step's data, which an error may have left half made."""
        self._flush_trajectory_assembly()
        self._make_carrier()

    def _add_frames_to_buffer(self, batch: TensorDictBase) -> None:
        for frame in batch.unbind(-1):
            self.replay_buffer.add(frame)
        self._record_replay_write(batch.numel())

    def rollout(self) -> TensorDictBase:
        self._undo()
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()  # Before the offload, because the hook may change the policy.
        batch = self._run_and_undo(self._collect)
        # Our `postproc`, a `Delivery`, copies each batch to its device. TorchRL calls it only while iterating, so a
        # user who calls `rollout` directly needs that copy made here.
        if batch is not None and not self._is_iterating and isinstance(self.postproc, Delivery):
            return self.postproc.send(batch)
        return batch

    def _run_and_undo(self, work: Callable[[], _Result]) -> _Result:
        """Call `work` with the env ready to step. Then run `_undo_steps`, however and wherever `work` has ended."""
        self._undo()
        try:
            try:
                self._undo_steps.append(self._acting_env.detach_transforms)
                self._acting_env.attach_transforms()
                # Between batches, `self.env` may be the user's own env. In the constructor, it doesn't exist yet.
                visible_env = getattr(self, "env", self._acting_env)
                self._undo_steps.append(functools.partial(setattr, self, "env", visible_env))
                self.env = self._acting_env
                with explain_policy_errors(self.policy, self._acting_env, is_offloaded=self._offload is not None):
                    return work()
            finally:
                self._undo()
        finally:
            self._undo()  # In case the call above was itself interrupted.

    def _undo(self) -> None:
        """Run all `_undo_steps`, last first. After an interruption they all run again, so each must be repeatable."""
        with contextlib.ExitStack() as stack:
            for step in self._undo_steps:
                stack.callback(step)
        self._undo_steps.clear()

    def _collect(self) -> TensorDictBase:
        """Collect one batch, on the lean path or with TorchRL's loop."""
        self._install_policy()
        self._pause_statistics()
        with set_exploration_type(self.exploration_type):
            lean_plan = self._plan()
        if isinstance(lean_plan, Plan):
            return self._lean_rollout(lean_plan)
        self._undo_steps.append(functools.partial(setattr, self, "pre_collect_hook", self.pre_collect_hook))
        self.pre_collect_hook = None  # Our `rollout` has called it, and TorchRL's would call it again.
        return super().rollout()

    def _install_policy(self) -> None:
        """Prepare the policy for this batch. If it is another object or writes other keys, tell TorchRL."""
        users_policy = self.policy
        outputs = output_keys(users_policy)
        acting_policy = self._prepare_policy()
        if acting_policy is self._installed_policy and outputs == self._installed_outputs:
            return
        # The first undo step runs last, so the policy will be back on its device by then.
        self._undo_steps.insert(0, functools.partial(self._expose_policy, users_policy))
        self._setup_policy_and_weights(acting_policy)
        if outputs != self._installed_outputs:  # TorchRL silently drops any key that its batch wasn't laid out for.
            self._maybe_make_final_rollout(make_rollout=self._use_buffers)
        self._installed_policy, self._installed_outputs = acting_policy, outputs

    def _prepare_policy(self) -> Any:
        """Return the policy to act with: the background thread's copy, or else the user's own, offloaded."""
        if self._get_thread_policy is not None:
            return self._get_thread_policy()
        # A thread that TorchRL has started, as for `start()` or an `Evaluator`, may not use the GPU, and so can't
        # offload.
        if _upstream.background_job():
            return self.policy
        # The env's wrappers and the policy each have a copy of the action spec. Give all the latest mask and bounds.
        synced_specs = synced_specs_of(self._acting_env)
        synced_specs.add_random_policy(self.policy, self._acting_env)
        synced_specs.sync()
        self._undo_steps.append(self._restore_policy)
        if self._offload is not None:
            with self._weight_update_lock:
                self._offload.to_cpu(self.policy)
        return self.policy

    def _restore_policy(self) -> None:
        """Move the policy back to its device, and pass on what the batch has written to any copy of the action spec."""
        synced_specs = self._acting_env.transform.cast.synced_specs
        synced_specs.sync(on_device=False)  # Sync the CPU copies first, while the policy's copy is still among them.
        if self._offload is not None:
            with self._weight_update_lock:
                self._offload.restore()
        synced_specs.mark_as_synced()  # The move of the policy's copy must not count as a new mask or new bounds.
        synced_specs.sync()

    def _expose_policy(self, policy: Any) -> None:
        """Point the public attributes at the user's policy, after TorchRL has pointed them at what acts on the CPU."""
        self.policy = policy
        self.policy_weights = TensorDict.from_module(policy).data if isinstance(policy, nn.Module) else TensorDict()

    def _pause_statistics(self) -> None:
        """Keep running normalisation statistics fixed during the batch. Its frames are merged in afterwards."""
        transforms = list(self._acting_env.transform)
        self._undo_steps.append(functools.partial(running.resume, transforms))
        running.pause(transforms)
        revisions = running.revisions(transforms)
        if revisions != self._stats_revisions:  # The batch's first observation was normalised with older statistics.
            running.normalise_again(self._carrier, transforms)
            self._stats_revisions = revisions

    def _plan(self) -> Plan | Unsupported:
        lean_plan = self._unsupported_setup() or self._planner.plan(self._acting_env, self._wrapped_policy)
        if self._lean:
            require_lean_path(lean_plan)
        return lean_plan

    def _unsupported_setup(self) -> Unsupported | None:
        """Say why the collector itself rules out the lean path, whatever its env and its policy are."""
        if not is_stock(self):
            return Unsupported("a method of the collector has been replaced")
        return self._unsupported_option

    def path(self) -> str:
        policy = None if isinstance(self.policy, RandomActor) else self.policy
        return describe(self._unsupported_setup() or make_plan(self._acting_env, policy))

    @torch.no_grad()
    def _lean_rollout(self, lean_plan: Plan) -> TensorDictBase:
        """Run the lean loop, with the same work before and after it as TorchRL's `rollout` does around its own loop."""
        if self.reset_at_each_iter:
            self._carrier.update(self.env.reset())
            self._start_new_trajectories()
        if lean_plan.parts.helpers:
            self._leave_cores_free(lean_plan.parts.helpers)
        sync_action_specs = self.env.transform.cast.synced_specs.step_sync()
        weight_lock = self._weight_update_lock  # TorchRL's weight receivers hold it while they write, from a thread.

        def act(inputs: Values) -> Values:  # `Values` is the lean path's flat dict in the place of a tensordict.
            if self._should_use_random_frames():
                return inputs | to_values(leaves_of(self.env.rand_action()))
            sync_action_specs()
            with weight_lock:
                return lean_plan.policy(inputs)

        # `BatchWriter` stacks the frames into a batch, within TorchRL's preallocated tensordict if there is one.
        writer = BatchWriter(self.env.batch_size, self._final_rollout if self._use_buffers else None)
        first_inputs = to_values(leaves_of(self._carrier))
        new_trajectory_ids = loop.trajectory_id_allocator(self._traj_pool.lock, self._traj_pool._traj_id)
        with set_exploration_type(self.exploration_type):
            next_inputs = loop.run(lean_plan.env, first_inputs, self.frames_per_batch, act, new_trajectory_ids, writer)
        self._carrier = tensordict_of(to_leaves(next_inputs), self.env.batch_size)
        batch = writer.write()
        self._record_stepped_frames(batch.numel())
        if self.replay_buffer is None:
            batch = batch.refine_names(..., "time")
        return self._maybe_set_truncated(batch)

    def _leave_cores_free(self, helper_processes: int) -> None:
        """Leave a core for each process that steps sub-envs. PyTorch's idle threads spin, and would take the cores."""
        threads = torch.get_num_threads()
        self._undo_steps.append(functools.partial(torch.set_num_threads, threads))
        free_cores = max(1, fast_cores() - helper_processes)
        torch.set_num_threads(min(threads, free_cores))

    def start(self) -> None:
        """Fill the replay buffer from a thread. `update_policy_weights_()` refreshes its CPU copy of a GPU policy."""
        if self._thread_copy is None and self.replay_buffer is not None and not self._background_uses_device():
            if needs_a_copy(self.policy):
                self._thread_copy = ThreadCopy(self._acting_env)
            self._publish()
            self._run_and_undo(self._install_policy)
        super().start()

    def _publish(self) -> None:
        """Take a snapshot of the policy for the background thread, which applies it once, before its next batch."""
        if self._thread_copy is not None:
            synced_specs_of(self._acting_env).sync()
            apply_snapshot = self._thread_copy.read(self.policy)
            self._get_thread_policy = functools.cache(apply_snapshot)

    def _background_uses_device(self) -> bool:
        if self._offload is None and has_device_tensor(self.policy):
            return True
        return self._acting_env.actor_device != CPU or data_device_of(self._acting_env.base_env) != CPU

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        self._run_and_undo(functools.partial(super().reset, index, **kwargs))

    def getattr_policy(self, attr: str) -> Any:
        return getattr(self.policy, attr) if hasattr(self.policy, attr) else super().getattr_policy(attr)

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """Stop collecting, and close the env unless another collector is using it."""
        super().shutdown(timeout, close_env=False, raise_on_error=raise_on_error)
        self._batches = None
        self._acting_env.release(close_env)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what can't be pickled. With no `_installed_policy`, the next batch wraps the policy again."""
        self._undo()
        state = {name: value for name, value in vars(self).items() if name not in _POLICY_WRAPPERS}
        state.update(_installed_policy=None, _batches=None, _thread_copy=None, _get_thread_policy=None, _undo_steps=[])
        return state

    def _policies(self) -> list[Any]:
        return [self.policy]

    def _envs(self) -> list[ActingEnv]:
        return [self._acting_env]

    def _counters(self) -> dict[str, Any]:
        return _only_counters(Collector.state_dict(self))

    def _load_counters(self, state: dict[str, Any]) -> None:
        Collector.load_state_dict(self, _only_counters(state), strict=False)

    def _increment_versions(self, workers: Sequence[int]) -> None:
        self.increment_version()


def unsupported_option(options: dict[str, Any], lean: bool | None, actor_device: torch.device) -> Unsupported | None:
    """Name the argument of a collector that rules out the lean path, if there is one."""
    if lean is False:
        return Unsupported("the collector has lean=False")
    if actor_device != CPU:
        return Unsupported("the policy acts on the device")
    if options.get("replay_buffer") is not None and not options.get("extend_buffer", True):
        return Unsupported("the collector has extend_buffer=False")
    for name in _OPTIONS_FOR_TORCHRLS_LOOP:
        if options.get(name):
            return Unsupported(f"the collector has {name}={options[name]!r}")
    return None


def require_lean_path(lean_plan: Plan | Unsupported) -> None:
    """Raise the error for `lean=True` if planning has ended in a reason against the lean path."""
    if isinstance(lean_plan, Unsupported):
        raise ValueError(f"lean=True can't be kept, because {lean_plan}. Leave lean out, and TorchRL's loop runs.")


def counts_steps(env: EnvBase) -> bool:
    """Tell whether `env` has a step count, with which `max_frames_per_traj` would conflict."""
    return any("step_count" in path_of(key) for key in spec_keys(env.observation_spec))


def _limit_episodes(env: ActingEnv, max_frames: int | None) -> None:
    """Apply `max_frames_per_traj`. TorchRL's own wrapper would count on the GPU, after `env` has moved the data."""
    if max_frames is not None and max_frames > 0:
        if counts_steps(env):
            raise ValueError("The env already counts steps. Use StepCounter(max_steps=n), not max_frames_per_traj.")
        env.append_transform(StepCounter(max_steps=max_frames))


def _buffer_takes_single_frames(kwargs: dict[str, Any]) -> bool:
    """Tell whether TorchRL, given `kwargs`, would call `replay_buffer.add` at every step."""
    by_trajectory = "trajs_per_batch" in kwargs or kwargs.get("replay_write_mode") == "trajectory"
    return "replay_buffer" in kwargs and not kwargs.get("extend_buffer", True) and not by_trajectory


def _only_counters(state: dict[str, Any]) -> dict[str, Any]:
    """Drop the env's and the policy's state dicts from a collector's state."""
    return {name: value for name, value in state.items() if not name.endswith("_state_dict")}
