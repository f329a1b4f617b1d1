"""The parent's side of workers, on processes or on Ray: what they are sent, and their life after an interruption."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from tensordict import TensorDictBase

from .._objects.copies import Sender
from .._simulators import mapping
from .._simulators.gymnasium_envs import as_in_torchrl
from .._simulators.helper import pickle_call, unpack_reply
from .._transfer.action_specs import synced_specs_of
from .acting_env import ActingEnv, split_at_cast
from .base import CurrentCollector
from .in_worker import Update, WorkerSettings
from .lean.plan import Plan, describe, plan
from .lean.values import Unsupported
from .local import insisting, obstacle
from .policy import output_keys
from .worker_envs import EnvRecipe, shares_memory
from .worker_transforms import FollowedEnv, Report


class WorkerSource(NamedTuple):
    """What one worker follows, and the user's function that makes its env, if there is one."""

    policy: Any
    env: ActingEnv
    function: Callable[[], Any] | None


class WorkersCollector(CurrentCollector):
    """An exception during a batch ends the workers and leaves the env open. The next batch starts new workers."""

    total_frames: float
    postproc: Any

    def __init__(self, sources: Sequence[WorkerSource], lean: bool | None = None, **kwargs: Any) -> None:
        self._sources, self._options, self._lean = list(sources), kwargs, lean
        if lean:
            insisting(self._plan(), lean)
        self.policy, self._is_as_in_torchrl = sources[0].policy, as_in_torchrl.get()
        self._functions = {
            source.env: source.function for source in reversed(sources)
        }  # What made each of the parent's envs.
        self._followed = {env: FollowedEnv(env.owner, shares_memory(made)) for env, made in self._functions.items()}
        # Workers with the same policy and env share an update, which goes by the first of them.
        pairs = [(id(source.policy), source.env) for source in sources]
        self._leaders = [pairs.index(pair) for pair in pairs]
        self._senders = {leader: Sender() for leader in self._leaders}
        self._tracks_versions = bool(kwargs.get("track_policy_version"))
        self._versions, self._loads = [0] * len(sources), 0
        self._running = self._launching = self._shut = False
        self._has_edits = self._has_lost_edits = False  # Both are about what `map_simulators` may have changed.
        self._launch(is_first=True)
        mapping.copied_to_workers.update(mapping.innermost(env) for env in self._followed)

    def _start_workers(self, recipes: list[EnvRecipe], settings: list[WorkerSettings], options: dict[str, Any]) -> None:
        raise NotImplementedError

    def _end_workers(self, timeout: float | None, raise_on_error: bool) -> None:
        raise NotImplementedError

    def _file_for(self, leader: int) -> Path | None:
        return None

    def _send(self, updates: dict[int, Update]) -> None:
        raise NotImplementedError

    def _reports(self) -> Iterator[tuple[int, list[Report]]]:
        """By worker, what its normalisers have counted and not yet reported."""
        raise NotImplementedError

    def _replies(self, method: str, arguments: list[tuple[Any, ...]]) -> list[bytes]:
        """Have each worker's collector call `method` between two batches, and return what each gives."""
        raise NotImplementedError

    def _gather(self) -> None:
        reports = list(self._reports()) if self._running else []
        for env, followed in self._followed.items() if reports else ():
            followed.merge(report for index, some in reports if self._sources[index].env is env for report in some)

    def _explained(self, error: Exception) -> str | None:
        """Which worker `error` comes from, and why."""
        raise NotImplementedError

    def _plan(self) -> Plan | Unsupported:
        """What the first worker finds for itself."""
        first = self._sources[0]
        return obstacle(self._options, self._lean, first.env.transform.cast.device) or plan(first.env, first.policy)

    def path(self) -> str:
        return describe(self._plan())

    def _launch(self, is_first: bool = False) -> None:
        """Start workers, each with a seed of its own that `torch.manual_seed` decides, unless its function sets one."""
        policy, updates, self._layout = self.policy, self._updates(), self._current_layout()
        makers = [(source.env.owner, source.function) for source in self._sources]
        recipes = {maker: EnvRecipe.of(*maker, self._is_as_in_torchrl) for maker in dict.fromkeys(makers)}
        statistics = {env: followed.statistics() for env, followed in self._followed.items()}
        settings = [
            WorkerSettings(
                first=updates[leader],
                statistics=statistics[source.env],
                is_alike=source.function is self._functions[source.env],
                seed=seed,
                keeps_seed=is_first and source.function is not None,
                file=self._file_for(leader),
                lean=self._lean,
            )
            for source, leader, seed in zip(
                self._sources, self._leaders, torch.randint(2**31, [len(makers)]).tolist(), strict=True
            )
        ]
        try:
            self._launching = True
            self._start_workers([recipes[maker] for maker in makers], settings, dict(self._options))
            self._running = True
        finally:
            self._launching, self.policy = False, policy  # TorchRL has put its own there.
            if not self._running:
                self._end_workers(timeout=1, raise_on_error=False)

    def _halt(self) -> None:
        self._running = False
        self._end_workers(timeout=3, raise_on_error=False)

    def _revive(self) -> None:
        if self._shut:
            raise RuntimeError("This collector has been shut down. Make a new one with make_collector.")
        if not self._running or self._layout_changed():
            self._halt()
            self._relaunch()

    def _relaunch(self) -> None:
        counters, total_frames, postproc = self._counters(), self.total_frames, self.postproc
        self._options.update(pre_collect_hook=self.pre_collect_hook, post_collect_hook=self.post_collect_hook)
        self._has_lost_edits = self._has_edits
        for followed in self._followed.values():
            followed.restart_wrapper_stats()
        try:
            self._launch()
        finally:
            self.total_frames, self.postproc = total_frames, postproc
            self._load_counters(counters)

    def _current_layout(self) -> list[Any]:
        """Workers share the memory of their batches with the parent, so other keys or transforms need other workers."""
        return [*map(output_keys, self._policies()), *(split_at_cast(env.owner) for env in self._followed)]

    def _layout_changed(self) -> bool:
        return self._layout != self._current_layout()

    def _updates(self) -> dict[int, Update]:
        policies, changes = self._policies(), {env: each.changes() for env, each in self._followed.items()}
        updates = {}
        for leader, sender in self._senders.items():
            synced_specs = synced_specs_of((env := self._sources[leader].env).owner)
            synced_specs.add_copies_in(policies[leader], env.owner)
            synced_specs.sync()
            packed = sender.pack((policies[leader], synced_specs.leaves()))
            wrapper_stats = self._followed[env].wrapper_stats()
            updates[leader] = Update(packed, changes[env], wrapper_stats, list(self._versions), self._loads)
        return updates

    def _publish(self) -> None:
        if self._running:
            self._gather()
            self._send(self._updates())

    def iterator(self) -> Iterator[TensorDictBase | None]:
        while self._counters()["frames"] < self.total_frames:
            self._revive()
            self._refuse_lost_edits()
            self._publish()
            yield from self._batches_of_these_workers()
            if not self._layout_changed():
                return

    def _batches_of_these_workers(self) -> Iterator[TensorDictBase | None]:
        try:
            for batch in super().iterator():
                self._gather()
                yield batch
                if self._layout_changed():
                    return
                self._publish()
        except (Exception, KeyboardInterrupt) as error:
            try:
                failure = self._explained(error) if isinstance(error, Exception) else None
            finally:
                self._halt()
            if failure is None:
                raise
            raise RuntimeError(failure) from error

    def start(self) -> None:
        self._revive()
        self._refuse_lost_edits()
        super().start()

    def map_simulators(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        self._revive()
        counts = self._ask_workers("count_simulators", [()] * len(self._sources))
        arguments = mapping.arguments_by_simulator(function, values, sum(counts))
        edges = itertools.pairwise([0, *itertools.accumulate(counts)])
        requests = [(pickle_call("map", function, arguments[start:stop]),) for start, stop in edges]
        self._has_edits, self._has_lost_edits = True, False
        return [result for results in self._ask_workers("map_own_simulators", requests) for result in results]

    def _ask_workers(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Call a method of each worker's collector. An exception in one is raised here, after all have replied."""
        replies = self._replies(method, arguments)
        return [unpack_reply(reply, f"collector worker {index}") for index, reply in enumerate(replies)]

    def _refuse_lost_edits(self) -> None:
        if self._has_lost_edits:
            raise RuntimeError(
                "This collector has started new workers, after an error or a change to the policy or the transforms. "
                "Their simulators lack what map_simulators changed. Call collector.map_simulators again, and go on."
            )

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._revive()
        return super().set_seed(seed, static_seed)

    def _shut_down(self, timeout: float | None, close_env: bool, raise_on_error: bool) -> None:
        self._running, self._batches = False, None
        try:
            self._end_workers(timeout, raise_on_error)
        finally:
            self._shut = True
            for env in self._followed:
                mapping.copied_to_workers.discard(mapping.innermost(env))
                env.release(close_env)

    @property
    def policy_version(self) -> int | None:
        """The version that all workers have, if it is tracked and they agree."""
        return self._versions[0] if self._tracks_versions and len(set(self._versions)) == 1 else None

    def get_policy_version(self) -> int | None:
        return self.policy_version

    def worker_policy_versions(self) -> dict[int, int | None]:
        """By worker, the version with which it starts its next batch."""
        return {index: version if self._tracks_versions else None for index, version in enumerate(self._versions)}

    def increment_version(self) -> None:
        self._count_update(range(len(self._sources)))

    def _count_update(self, workers: Sequence[int]) -> None:
        self._versions = [version + (index in workers) for index, version in enumerate(self._versions)]

    def state_dict(self) -> dict[str, Any]:
        self._gather()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any, **kwargs: Any) -> None:
        self._gather()
        super().load_state_dict(state_dict, **kwargs)

    def _counters(self) -> dict[str, Any]:
        return {"policy_version": self.policy_version} if self._tracks_versions else {}

    def _load_counters(self, state: dict[str, Any]) -> None:
        self._loads += 1
        if isinstance(version := state.get("policy_version"), int):
            self._versions = [version] * len(self._sources)

    def _policies(self) -> list[Any]:
        return [self.policy if source.policy is self._sources[0].policy else source.policy for source in self._sources]

    def _envs(self) -> list[ActingEnv]:
        return [source.env for source in self._sources]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "A collector with workers can't be copied or pickled. Make another with make_collector, and give it "
            "this one's state_dict()."
        )
