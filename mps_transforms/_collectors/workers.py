"""`WorkersCollector`: the parent's side of a collector with workers. Its subclasses run them as processes or on Ray.

The user's policy and env stay in the parent, and each worker has CPU copies of them. Before a batch the parent
*publishes* an `Update`, with the policy and any changes to the env's transforms. After a batch it merges the workers'
`Report`s, of the frames that their normalisers have seen, into the user's env.

Workers are disposable. An exception during a batch ends them, and so does a change to the policy's output keys or to
the list of transforms. The env stays open, and the next batch starts new workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import TensorDictBase

from .._objects.copies import Sender
from .._simulators import mapping
from .._simulators.gymnasium_envs import keeps_stock_spaces
from .._simulators.helper import pickle_call, unpack_reply
from .._transfer.action_specs import synced_specs_of
from .acting_env import ActingEnv, split_at_cast
from .base import CurrentCollector
from .in_worker import Update, WorkerSettings
from .lean.plan import Plan, describe, make_plan
from .lean.values import Unsupported
from .local import require_lean_path, unsupported_option
from .policy import output_keys
from .worker_envs import EnvRecipe, shares_memory
from .worker_transforms import ParentTransforms, Report


class WorkerSource(NamedTuple):
    """The objects in the parent that one worker copies."""

    policy: Any
    env: ActingEnv  # A thin wrapper of the user's env, which is its `user_env`.
    env_function: Callable[[], Any] | None  # The user's function for the worker's env. With `None`, `env` is copied.


class WorkersCollector(CurrentCollector):
    """Keeps workers in sync with the user's policy and env. A subclass also inherits from a TorchRL collector.

    Workers with the same policy and the same env form a *group*, and get the same `Update`. A group's number is the
    index of its first worker. `lean` is passed on to the workers: it is about the *lean path*, this package's faster
    replacement for TorchRL's rollout loop.
    """

    total_frames: float
    postproc: Any

    def __init__(self, sources: Sequence[WorkerSource], lean: bool | None = None, **kwargs: Any) -> None:
        self._sources = list(sources)
        self._options = kwargs
        self._lean = lean
        if lean:
            require_lean_path(self._plan())
        self.policy = sources[0].policy
        # Whether to skip our fix for `Discrete` spaces that don't start at 0. Read now, so restarted workers agree.
        self._keeps_torchrls_spaces = keeps_stock_spaces.get()

        self._function_of_env: dict[ActingEnv, Any] = {}  # The function that has made each of the parent's envs.
        for source in sources:
            self._function_of_env.setdefault(source.env, source.env_function)
        self._transforms_of_env = {
            env: ParentTransforms(env.user_env, shares_memory(function))
            for env, function in self._function_of_env.items()
        }
        group_keys = [(id(source.policy), source.env) for source in sources]
        self._group_of_worker = [group_keys.index(key) for key in group_keys]
        self._policy_senders = {group: Sender() for group in self._group_of_worker}  # Each pickles a policy's state.

        self._tracks_versions = bool(kwargs.get("track_policy_version"))
        self._policy_versions = [0] * len(sources)
        self._state_loads = 0
        self._has_workers = self._is_launching = self._is_shut_down = False
        self._has_edited_simulators = False  # Whether the user has called `map_simulators`.
        self._has_lost_edits = False  # Whether the workers that `map_simulators` reached have been replaced since.
        self._launch(is_first=True)
        for env in self._transforms_of_env:  # `env.map_simulators` will warn that it doesn't reach the workers.
            mapping.copied_to_workers.add(mapping.innermost(env))

    # What a subclass provides.

    def _start_workers(self, recipes: list[EnvRecipe], settings: list[WorkerSettings], options: dict[str, Any]) -> None:
        """Run TorchRL's constructor, with an env function and settings for each worker."""
        raise NotImplementedError

    def _end_workers(self, timeout: float | None, raise_on_error: bool) -> None:
        raise NotImplementedError

    def _update_file_of(self, group: int) -> Path | None:
        """Return the file in which the workers of `group` find their updates, if updates go through files."""
        return None

    def _send_updates(self, updates_by_group: dict[int, Update]) -> None:
        raise NotImplementedError

    def _take_reports(self) -> dict[int, list[Report]]:
        """Return the reports that haven't been taken yet, by worker."""
        raise NotImplementedError

    def _call_workers(self, method: str, arguments_by_worker: list[tuple[Any, ...]]) -> list[bytes]:
        """Call `method` on each worker's collector, between two of its batches, and return the pickled replies."""
        raise NotImplementedError

    def _describe_failure(self, error: Exception) -> str | None:
        """Say which worker has caused `error`, and how. Return `None` if no worker has."""
        raise NotImplementedError

    # Collecting.

    def iterator(self) -> Iterator[TensorDictBase | None]:
        while self._counters()["frames"] < self.total_frames:
            self._ensure_workers()
            self._refuse_lost_edits()
            self._publish()
            yield from self._batches_until_layout_changes()
            if not self._layout_changed():
                return

    def _batches_until_layout_changes(self) -> Iterator[TensorDictBase | None]:
        try:
            for batch in super().iterator():
                self._merge_reports()
                yield batch
                if self._layout_changed():
                    return
                self._publish()
        except (Exception, KeyboardInterrupt) as error:
            try:  # First, since ending the workers destroys their exit codes.
                failure = self._describe_failure(error) if isinstance(error, Exception) else None
            finally:
                self._abort_workers()
            if failure is None:
                raise
            raise RuntimeError(failure) from error

    def start(self) -> None:
        self._ensure_workers()
        self._refuse_lost_edits()
        super().start()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._ensure_workers()
        return super().set_seed(seed, static_seed)

    def path(self) -> str:
        return describe(self._plan())

    def _plan(self) -> Plan | Unsupported:
        """Predict whether the first worker can take the lean path: return a plan, or the reason against it."""
        first = self._sources[0]
        return unsupported_option(self._options, self._lean, first.env.actor_device) or make_plan(
            first.env, first.policy
        )

    # Syncing.

    def _publish(self) -> None:
        if self._has_workers:
            self._merge_reports()
            self._send_updates(self._make_updates())

    def _make_updates(self) -> dict[int, Update]:
        """Return the current `Update` for each group."""
        policies = self._policies()
        changes = {env: transforms.changed_values() for env, transforms in self._transforms_of_env.items()}
        updates = {}
        for group, sender in self._policy_senders.items():
            policy = policies[group]
            env = self._sources[group].env
            # Each wrapper of the env has a copy of the action spec, and the policy may use one. Give all copies the
            # latest action mask and bounds. Pack them with the policy, so the worker can keep the policy's in sync.
            synced_specs = synced_specs_of(env.user_env)
            synced_specs.add_random_policy(policy, env.user_env)
            synced_specs.sync()
            updates[group] = Update(
                policy=sender.pack((policy, synced_specs.leaves())),
                transforms=changes[env],
                wrapper_stats=self._transforms_of_env[env].wrapper_stats(),
                policy_versions=list(self._policy_versions),
                state_loads=self._state_loads,
            )
        return updates

    def _merge_reports(self) -> None:
        reports = self._take_reports() if self._has_workers else {}
        if reports:
            for env, transforms in self._transforms_of_env.items():
                transforms.merge({worker: reports[worker] for worker in reports if self._sources[worker].env is env})

    # Starting and ending workers.

    def _launch(self, is_first: bool = False) -> None:
        """Start the workers, each with its own seed. The seeds come from PyTorch's global generator."""
        users_policy = self.policy
        updates = self._make_updates()
        self._launched_layout = self._batch_layout()
        recipes = self._env_recipes()
        statistics = {env: transforms.statistics() for env, transforms in self._transforms_of_env.items()}
        seeds = torch.randint(2**31, [len(self._sources)]).tolist()
        settings = [
            WorkerSettings(
                first_update=updates[group],
                statistics=statistics[source.env],
                # A worker whose env function differs from the parent's keeps any statistics that its function sets.
                overwrites_statistics=source.env_function is self._function_of_env[source.env],
                seed=seed,
                # If a restarted worker kept the seed that its env function sets, it would repeat its earlier episodes.
                keeps_own_seed=is_first and source.env_function is not None,
                update_file=self._update_file_of(group),
                lean=self._lean,
            )
            for source, group, seed in zip(self._sources, self._group_of_worker, seeds, strict=True)
        ]
        try:
            self._is_launching = True
            self._start_workers(recipes, settings, dict(self._options))
            self._has_workers = True
        finally:
            self._is_launching = False
            self.policy = users_policy  # TorchRL's constructor has overwritten it.
            if not self._has_workers:
                self._end_workers(timeout=1, raise_on_error=False)

    def _env_recipes(self) -> list[EnvRecipe]:
        """Return the function that builds each worker's env. Making one pickles the env, so equal ones are shared."""
        keys = [(source.env.user_env, source.env_function) for source in self._sources]
        recipes = {}
        for env, function in dict.fromkeys(keys):
            recipes[env, function] = EnvRecipe.of(env, function, self._keeps_torchrls_spaces)
        return [recipes[key] for key in keys]

    def _ensure_workers(self) -> None:
        """Start new workers if the last ones have ended, or were started for another layout of the batch."""
        if self._is_shut_down:
            raise RuntimeError("This collector has been shut down. Make a new one with make_collector.")
        if not self._has_workers or self._layout_changed():
            self._abort_workers()
            self._relaunch()

    def _relaunch(self) -> None:
        """Launch again. That runs TorchRL's constructor again, so save and restore what the constructor resets."""
        counters = self._counters()
        total_frames = self.total_frames
        postproc = self.postproc
        self._options.update(pre_collect_hook=self.pre_collect_hook, post_collect_hook=self.post_collect_hook)
        self._has_lost_edits = self._has_edited_simulators
        for transforms in self._transforms_of_env.values():
            transforms.invalidate_wrapper_stats()  # New workers' Gymnasium normalisers then get the parent's values.
        try:
            self._launch()
        finally:
            self.total_frames = total_frames
            self.postproc = postproc
            self._load_counters(counters)

    def _batch_layout(self) -> tuple[list[Any], list[Any]]:
        """Return what decides a batch's keys, its *layout*. Workers write into shared memory, whose keys are fixed."""
        policy_outputs = [output_keys(policy) for policy in self._policies()]
        transforms = [split_at_cast(env.user_env) for env in self._transforms_of_env]
        return policy_outputs, transforms

    def _layout_changed(self) -> bool:
        return self._launched_layout != self._batch_layout()

    def _abort_workers(self) -> None:
        self._has_workers = False
        self._end_workers(timeout=3, raise_on_error=False)

    def _shut_down(self, timeout: float | None, close_env: bool, raise_on_error: bool) -> None:
        """End the workers for good, and release the parent's envs."""
        self._has_workers = False
        self._batches = None
        try:
            self._end_workers(timeout, raise_on_error)
        finally:
            self._is_shut_down = True
            for env in self._transforms_of_env:
                mapping.copied_to_workers.discard(mapping.innermost(env))
                env.release(close_env)

    # Reaching the *simulators*, which are the single envs beneath the workers' transforms.

    def map_simulators(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        """Call `function(simulator, *its_values)` in the workers. Each of `values` has an item for every simulator."""
        self._ensure_workers()
        counts = self._ask_workers("count_simulators", [()] * len(self._sources))
        arguments = mapping.arguments_by_simulator(function, values, sum(counts))
        requests = []
        for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)]):
            request = pickle_call("map", function, arguments[start:stop])  # One worker's share of the simulators.
            requests.append((request,))
        self._has_edited_simulators = True
        self._has_lost_edits = False
        results_by_worker = self._ask_workers("map_own_simulators", requests)
        return list(itertools.chain.from_iterable(results_by_worker))

    def _ask_workers(self, method: str, arguments_by_worker: list[tuple[Any, ...]]) -> list[Any]:
        """Return the result of `method` in each worker. An exception in one is raised here, after all have replied."""
        replies = self._call_workers(method, arguments_by_worker)
        return [unpack_reply(reply, f"collector worker {worker}") for worker, reply in enumerate(replies)]

    def _refuse_lost_edits(self) -> None:
        if self._has_lost_edits:
            raise RuntimeError(
                "This collector has started new workers, after an error or a change to the policy or the transforms. "
                "Their simulators lack what map_simulators changed. Call collector.map_simulators again, and go on."
            )

    # Policy versions, for TorchRL's `track_policy_version`, and state dicts.

    @property
    def policy_version(self) -> int | None:
        """The version that all workers have, if it is tracked and they agree."""
        all_agree = len(set(self._policy_versions)) == 1
        return self._policy_versions[0] if self._tracks_versions and all_agree else None

    def get_policy_version(self) -> int | None:
        return self.policy_version

    def worker_policy_versions(self) -> dict[int, int | None]:
        """Return the version with which each worker starts its next batch."""
        versions = enumerate(self._policy_versions)
        return {worker: version if self._tracks_versions else None for worker, version in versions}

    def increment_version(self) -> None:
        self._increment_versions(range(len(self._sources)))

    def _increment_versions(self, workers: Sequence[int]) -> None:
        for worker in set(workers):
            self._policy_versions[worker] += 1

    def state_dict(self) -> dict[str, Any]:
        self._merge_reports()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any, **kwargs: Any) -> None:
        self._merge_reports()  # Otherwise earlier frames would be merged into the loaded statistics.
        super().load_state_dict(state_dict, **kwargs)

    def _counters(self) -> dict[str, Any]:
        """Return the policy version. A subclass adds TorchRL's counters, `"frames"` and `"iter"`."""
        return {"policy_version": self.policy_version} if self._tracks_versions else {}

    def _load_counters(self, state: dict[str, Any]) -> None:
        self._state_loads += 1  # When a worker sees this change, it gives its trajectories new ids.
        version = state.get("policy_version")
        if isinstance(version, int):
            self._policy_versions = [version] * len(self._sources)

    def _policies(self) -> list[Any]:
        """List each worker's policy. Assigning `self.policy` replaces the first policy in every worker that has it."""
        first_policy = self._sources[0].policy
        return [self.policy if source.policy is first_policy else source.policy for source in self._sources]

    def _envs(self) -> list[ActingEnv]:
        return [source.env for source in self._sources]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "A collector with workers can't be copied or pickled. Make another with make_collector, and give it "
            "this one's state_dict()."
        )
