"""A run in progress: its env, agent and collector, and the figures of each batch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from typing import Any, Self

import torch
from tensordict import TensorDictBase

from .. import ReadyEnv, SafeDeviceCast, make_collector
from .._envs.state import portable
from .._transfer.devices import CPU
from .agent import Agent
from .environment import STATS_FRAMES, make_env, make_test_env
from .evaluation import EPISODES, episodes_of, likeliest_policy, mean_of
from .load_policy import restore
from .settings import Settings

_LOWER_THE_RATE = "The checkpoint is from before. Try --resume with a lower --lr."


class Training:
    """A new run with `options`, or the `saved` one continued with them. `collecting` goes to the collector."""

    def __init__(
        self,
        options: dict[str, Any],
        device: torch.device,
        saved: dict[str, Any] | None = None,
        processes: int | str = 1,
        **collecting: Any,
    ) -> None:
        self._options, self.settings = options, (settings := Settings(**options))
        self.frames: int = saved["frames"] if saved else 0
        self.metrics: list[dict[str, Any]] = saved["metrics"] if saved else []
        self._device = device
        torch.manual_seed(seed := settings.seed + self.frames)
        stats = "running" if settings.is_wide else "fixed"
        self.env = make_env(dataclasses.replace(settings, seed=seed), device, processes, stats=stats)
        self.agent = Agent(self.env, device, settings)
        if saved:
            self.env.load_state_dict(_with_a_count(saved["env"], self.frames + STATS_FRAMES))
            self.agent.load_state_dict(saved)
        steps = max(2, math.ceil(min(settings.batch, settings.frames - self.frames) / settings.members))
        collecting |= {"frames_per_batch": steps * settings.members, "num_collectors": settings.workers or None}
        self._collector = make_collector(self.env, self.agent.actor, **collecting)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._collector.shutdown()

    def advance(self) -> dict[str, Any]:
        """Collect a batch and learn from it. The result is its row of the metrics."""
        start = time.perf_counter()
        batch = self._collector.next()
        ends = SafeDeviceCast("cpu")(batch["next"].select("episode_reward", "done"))
        middle = time.perf_counter()
        figures = self.agent.learn(batch, self.frames / self.settings.frames)
        if not math.isfinite(figures["loss"] + figures["kl"]):
            raise RuntimeError(
                _why_not_finite(batch, figures, self.frames + batch.numel(), self.settings.env, self.agent.inputs)
            )
        end = time.perf_counter()

        self.frames += batch.numel()
        returns = ends["episode_reward"][ends["done"]]
        row = {
            "frames": self.frames,
            "mean_return": returns.mean().item() if len(returns) else None,
            "episodes": len(returns),
            "frames_per_second": batch.numel() / (end - start),
            "collect_seconds": middle - start,
            "learn_seconds": end - middle,
        }
        every = self.settings.eval_every
        is_due = every and (self.frames % every < batch.numel() or self.frames >= self.settings.frames)
        score = self._evaluate() if is_due else None
        self.metrics.append(row | figures | {"eval_return": score})
        return self.metrics[-1]

    def evaluate_checkpoint(self, saved: dict[str, Any]) -> float:
        """Repeat the evaluation of an earlier checkpoint, with its own statistics and seed."""
        with self._forked_rng():
            env, policy = restore(saved)
            seed = Settings(**saved["settings"]).evaluation_seed
            with contextlib.closing(env):
                return mean_of(list(episodes_of(env, policy, EPISODES, seed)))

    def _forked_rng(self) -> contextlib.AbstractContextManager[None]:
        """Seeding an env seeds PyTorch too, and training mustn't depend on how often it is evaluated."""
        devices = [] if self._device == CPU else [self._device]
        return torch.random.fork_rng(devices, device_type=self._device.type)

    def _evaluate(self) -> float:
        with self._forked_rng():
            policy = likeliest_policy(self._test_env, self.settings, portable(self.agent.net.state_dict()))
            return mean_of(list(episodes_of(self._test_env, policy, EPISODES, self.settings.evaluation_seed)))

    @functools.cached_property
    def _test_env(self) -> ReadyEnv:
        return make_test_env(self.settings, CPU, stats=self.env)

    def state(self) -> dict[str, Any]:
        """What a run saves, with every tensor on the CPU."""
        tensors = portable({"env": self.env.state_dict()} | self.agent.state_dict())
        if not all(each.isfinite().all() for each in tensors["actor"].values()):
            raise RuntimeError(f"The weights are NaN or infinite after {self.frames} frames. {_LOWER_THE_RATE}")
        return {"settings": self._options, "frames": self.frames, "metrics": self.metrics} | tensors


def _with_a_count(state: dict[str, Any], frames: int) -> dict[str, Any]:
    """Format version 1 didn't save how many frames its running statistics are of."""
    return {name.removesuffix("loc") + "count": torch.tensor(frames) for name in state if name.endswith(".loc")} | state


def _why_not_finite(batch: TensorDictBase, figures: dict[str, float], frames: int, env: str, inputs: list[Any]) -> str:
    """Blame the env if it gave NaN before it was given one, and else the learner."""
    batch = SafeDeviceCast("cpu")(batch)
    keys = [*(("an observation", key) for key in inputs), ("an action", "action")]  # In the order of their making.
    keys += [*(("a next observation", ("next", key)) for key in inputs), ("a reward", ("next", "reward"))]
    faults = torch.stack([~batch[key].isfinite().reshape(*batch.shape, -1).all(-1) for _, key in keys], -1)
    found = faults.reshape(-1, *faults.shape[-2:]).any(0).nonzero()
    if len(found) and (what := keys[found[0, 1]][0]) != "an action":
        return f"{env} gave {what} that is NaN or infinite, within {frames} frames. Mend the env, and then --resume."
    return f"The loss is {figures['loss']} and the KL {figures['kl']} after {frames} frames. {_LOWER_THE_RATE}"
