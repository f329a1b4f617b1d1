"""The env of a run."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torchrl.data import Bounded, OneHot
from torchrl.envs import DTypeCastTransform, RewardSum

from mps_transforms import ReadyEnv, mps_ready

STATS_FRAMES = 1000


def make_env(
    name: str,
    device: torch.device,
    count: int = 1,
    seed: int | None = 0,
    stats_frames: int = STATS_FRAMES,
    envpool: bool = False,
    render_mode: str | None = None,
    stats: Any = "fixed",
) -> ReadyEnv:
    """`count` copies of a Gymnasium env, normalised, with each episode's return."""
    import gymnasium

    from .._builder.spaces import readable

    name = name.strip()
    env = mps_ready(name, device=device)
    check_fits(env, name)
    if envpool:
        shape = env.observation_spec["observation"].shape
        env = mps_ready(functools.partial(_pool, name, count), device=device)
        if (pooled := env.observation_spec_unbatched["observation"].shape) != shape:
            raise ValueError(
                f"EnvPool's {name} observes {pooled.numel()} numbers and Gymnasium's {shape.numel()}, so the agent "
                "couldn't be evaluated or played. Leave --envpool out."
            )
    elif count > 1:
        env = mps_ready(gymnasium.make_vec(name, count, "sync", wrappers=[readable]), device=device)
    elif render_mode is not None:
        if render_mode not in env.metadata.get("render_modes", ()):
            raise ValueError(f"{name} draws no pictures: it has no render mode {render_mode!r}. Leave --video out.")
        env = mps_ready(gymnasium.make(name, render_mode=render_mode), device=device)
    transforms, dtype = [RewardSum()], env.observation_spec["observation"].dtype
    if not dtype.is_floating_point:
        transforms.append(DTypeCastTransform(dtype, torch.float32, in_keys=["observation"]))
    if seed is not None:
        env.set_seed(seed)
    return mps_ready(env, *transforms, device=device, normalize=True, stats_frames=stats_frames, stats=stats)


def check_fits(env: ReadyEnv, name: str) -> None:
    """Refuse an env for which PPO's networks aren't made."""
    observation, action = env.observation_spec_unbatched.get("observation", None), env.action_spec_unbatched
    if observation is None or hasattr(observation, "keys") or observation.ndim != 1:
        raise ValueError(f"{name}'s observation isn't one vector, and this program's networks need one. Try Hopper-v5.")
    if not isinstance(action, Bounded | OneHot) or action.ndim != 1:
        raise ValueError(f"{name}'s action is neither a bounded vector nor one choice. Try Hopper-v5 or CartPole-v1.")


def _pool(name: str, count: int) -> Any:
    try:
        import envpool
    except ImportError as error:
        raise ImportError("--envpool needs EnvPool. Run: pip install envpool") from error
    if name not in envpool.list_all_envs():
        raise ValueError(f"EnvPool has no {name}. Leave --envpool out, or choose one of envpool.list_all_envs().")
    return envpool.make_gymnasium(name, num_envs=count)
