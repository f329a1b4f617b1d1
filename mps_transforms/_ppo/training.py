"""`Training`: a run of the `ppo` command in progress, with its env, agent and collector.

The command calls `advance` once for each batch, and saves what `state` returns. This file writes no files itself.
The env is a `ReadyEnv`: its simulator and transforms run on the CPU, and its data arrives on the device as float32.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase

from .. import ReadyEnv, SafeDeviceCast, make_collector
from .._envs.state import copy_to_cpu
from .._transfer.devices import CPU
from .agent import Agent
from .environment import STATS_FRAMES, make_eval_env, make_train_env
from .load_policy import EVAL_EPISODES, make_deterministic_policy, mean_return, play_episodes, restore_env_and_policy
from .settings import Settings

_ADVICE_ON_DIVERGENCE = "The checkpoint is from before. Try --resume with a lower --lr."


class Training:
    """A new run, or a resumed one. Leaving its `with` block shuts the collector down.

    Args:
        options: The fields of `Settings`, as a dict.
        device: The learner's device.
        saved: The checkpoint to resume, with its rows of metrics under "metrics".
        processes: The number of processes that step the envs, or "auto".
        collector_kwargs: Further arguments for `make_collector`.

    Attributes:
        frames: The number of frames trained on so far.
        metrics: A row of `metrics.csv` for each batch so far.
    """

    def __init__(
        self,
        options: dict[str, Any],
        device: torch.device,
        saved: dict[str, Any] | None = None,
        processes: int | str = 1,
        **collector_kwargs: Any,
    ) -> None:
        settings = Settings(**options)
        self.settings = settings
        self.frames: int = saved["frames"] if saved else 0
        self.metrics: list[dict[str, Any]] = saved["metrics"] if saved else []
        self._options = options
        self._device = device

        seed = settings.seed + self.frames  # A resumed run must not repeat the random numbers of its start.
        torch.manual_seed(seed)
        stats = "running" if settings.is_wide else "fixed"  # `--preset wide` keeps updating the normaliser.
        self.env = make_train_env(dataclasses.replace(settings, seed=seed), device, processes, stats=stats)
        self.agent = Agent(self.env, device, settings)
        if saved:
            self.env.load_state_dict(_add_missing_counts(saved["env"], self.frames + STATS_FRAMES))
            self.agent.load_state_dict(saved)

        # Every env takes the same number of steps, and at least two, so that the advantages can be standardised.
        wanted_frames = min(settings.batch, settings.frames - self.frames)
        steps_per_env = max(2, math.ceil(wanted_frames / settings.total_envs))
        self._collector = make_collector(
            self.env,
            self.agent.actor,
            frames_per_batch=steps_per_env * settings.total_envs,
            num_collectors=settings.workers or None,
            **collector_kwargs,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._collector.shutdown()

    def advance(self) -> dict[str, Any]:
        """Collect a batch, learn from it, evaluate if that is due, and return the batch's row of metrics."""
        started_at = time.perf_counter()
        batch = self._collector.next()
        outcomes = SafeDeviceCast("cpu")(batch["next"].select("episode_reward", "done"))
        collected_at = time.perf_counter()
        loss_metrics = self.agent.learn(batch, progress=self.frames / self.settings.frames)
        if not math.isfinite(loss_metrics["loss"] + loss_metrics["kl"]):
            raise RuntimeError(self._explain_non_finite_loss(batch, loss_metrics))
        finished_at = time.perf_counter()

        self.frames += batch.numel()
        returns = outcomes["episode_reward"][outcomes["done"]]
        row = {
            "frames": self.frames,
            "mean_return": returns.mean().item() if len(returns) else None,
            "episodes": len(returns),
            "frames_per_second": batch.numel() / (finished_at - started_at),
            "collect_seconds": collected_at - started_at,
            "learn_seconds": finished_at - collected_at,
            **loss_metrics,
            "eval_return": self._evaluate() if self._is_evaluation_due(batch.numel()) else None,
        }
        self.metrics.append(row)
        return row

    def state(self) -> dict[str, Any]:
        """Return all that is needed to resume the run."""
        state_dicts = copy_to_cpu({"env": self.env.state_dict(), **self.agent.state_dict()})  # A copy on the CPU.
        if not all(weight.isfinite().all() for weight in state_dicts["actor"].values()):
            raise RuntimeError(f"The weights are NaN or infinite after {self.frames} frames. {_ADVICE_ON_DIVERGENCE}")
        return {"settings": self._options, "frames": self.frames, "metrics": self.metrics, **state_dicts}

    def evaluate_checkpoint(self, checkpoint: dict[str, Any]) -> float:
        """Return the mean return of an earlier checkpoint, with that checkpoint's own statistics and seed."""
        with self._forked_rng():
            env, policy = restore_env_and_policy(checkpoint)
            seed = Settings(**checkpoint["settings"]).evaluation_seed
            with contextlib.closing(env):
                return mean_return(list(play_episodes(env, policy, EVAL_EPISODES, seed)))

    def _is_evaluation_due(self, batch_frames: int) -> bool:
        """Tell whether the latest batch has reached a multiple of `eval_every`, or has ended a run that evaluates."""
        if not self.settings.eval_every:
            return False
        return self.frames % self.settings.eval_every < batch_frames or self.frames >= self.settings.frames

    def _evaluate(self) -> float:
        """Return the mean return of the current weights, played on the CPU."""
        with self._forked_rng():
            env = self._eval_env
            policy = make_deterministic_policy(env, self.settings, copy_to_cpu(self.agent.net.state_dict()))
            return mean_return(list(play_episodes(env, policy, EVAL_EPISODES, self.settings.evaluation_seed)))

    @functools.cached_property
    def _eval_env(self) -> ReadyEnv:
        """An env that shares the training env's normalisation statistics, read-only."""
        return make_eval_env(self.settings, CPU, stats=self.env)

    def _forked_rng(self) -> contextlib.AbstractContextManager[None]:
        """Restore the random state after an evaluation. Seeding an env seeds PyTorch, which would alter training."""
        devices = [] if self._device == CPU else [self._device]
        return torch.random.fork_rng(devices, device_type=self._device.type)

    def _explain_non_finite_loss(self, batch: TensorDictBase, loss_metrics: dict[str, float]) -> str:
        """Blame the env if it produced a NaN or an infinity before the policy did. Else blame the learning rate."""
        frames = self.frames + batch.numel()
        culprit = _first_non_finite_entry(SafeDeviceCast("cpu")(batch), self.agent.in_keys)
        if culprit is None or culprit == "an action":
            return (
                f"The loss is {loss_metrics['loss']} and the KL {loss_metrics['kl']} after {frames} frames. "
                f"{_ADVICE_ON_DIVERGENCE}"
            )
        return (
            f"{self.settings.env} gave {culprit} that is NaN or infinite, within {frames} frames. "
            "Fix the env, and then --resume."
        )


def _first_non_finite_entry(batch: TensorDictBase, observation_keys: list[NestedKey]) -> str | None:
    """Describe the earliest value in `batch` that is NaN or infinite, or return `None` if there is no such value."""
    # These are in the order in which one step produces them.
    keys_by_description = {
        "an observation": observation_keys,
        "an action": ["action"],
        "a next observation": [("next", key) for key in observation_keys],
        "a reward": [("next", "reward")],
    }
    steps = batch.shape[-1]
    earliest_step = steps
    culprit = None
    for description, keys in keys_by_description.items():
        for key in keys:
            is_bad_frame = ~batch[key].isfinite().reshape(*batch.shape, -1).all(-1)
            is_bad_step = is_bad_frame.reshape(-1, steps).any(0)  # In any of the envs.
            bad_steps = is_bad_step.nonzero().flatten().tolist()
            if bad_steps and bad_steps[0] < earliest_step:
                earliest_step = bad_steps[0]
                culprit = description
    return culprit


def _add_missing_counts(env_state: dict[str, Any], frames: int) -> dict[str, Any]:
    """Give each normaliser in `env_state` a `count` of `frames` beside its `loc`, unless it has a count already.

    Running statistics need the number of frames that they cover, which checkpoints of format version 1 didn't save.
    """
    counts = {key.removesuffix("loc") + "count": torch.tensor(frames) for key in env_state if key.endswith(".loc")}
    return counts | env_state
