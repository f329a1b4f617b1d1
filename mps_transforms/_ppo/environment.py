"""The env of a run."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torchrl.data import Bounded, MultiOneHot, OneHot
from torchrl.envs import DTypeCastTransform, RewardSum

from .. import ReadyEnv, mps_ready
from .encoders import inputs_of, is_image
from .settings import Settings
from .tasks import make_task

STATS_FRAMES = 1000


def make_env(settings: Settings, device: torch.device, processes: Any = 1, **statistics: Any) -> ReadyEnv:
    """The envs that a run trains on, normalised, with each episode's return. `statistics` go to `mps_ready`."""
    env = _single(settings, device)
    if settings.envpool:
        env = _pooled(settings, env)
    elif settings.envs > 1:
        task = functools.partial(make_task, settings.env, settings.env_args)
        env = mps_ready(task, device=device, num_envs=settings.envs, processes=processes)
    env.set_seed(settings.seed)
    return _normalised(env, **{"stats_frames": STATS_FRAMES} | statistics)


def make_test_env(settings: Settings, device: torch.device, draws: bool = False, **statistics: Any) -> ReadyEnv:
    """One env to evaluate on."""
    env = _single(settings, device)
    if draws:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ValueError(f"{settings.env} draws no pictures: it has no render mode 'rgb_array'. Leave --video out.")
        env = mps_ready(make_task(settings.env, {**settings.env_args, "render_mode": "rgb_array"}), device=device)
    return _normalised(env, **statistics)


def check_fits(env: ReadyEnv, name: str) -> None:
    """Refuse an env for which PPO's networks aren't made."""
    for key, spec in inputs_of(env).items():
        if spec.dtype is None or -1 in spec.shape:
            raise ValueError(f"{name}'s {key!r} is text or varies in size. Leave it out, with FilterObservation.")
    action = env.action_spec_unbatched
    if type(action) is not OneHot and not (isinstance(action, Bounded | MultiOneHot) and action.ndim == 1):
        raise ValueError(f"{name}'s action is neither a bounded vector nor choices. Try Hopper-v5 or CartPole-v1.")


def _single(settings: Settings, device: torch.device) -> ReadyEnv:
    check_fits(env := mps_ready(make_task(settings.env, settings.env_args), device=device), settings.env)
    return env


def _normalised(env: ReadyEnv, **statistics: Any) -> ReadyEnv:
    inputs, transforms = inputs_of(env), [RewardSum()]
    keys = [key for key, spec in inputs.items() if spec.dtype.is_floating_point and not is_image(spec)]
    if not keys and list(inputs) == ["observation"] and (spec := inputs["observation"]).ndim == 1:
        transforms.append(DTypeCastTransform(spec.dtype, torch.float32, in_keys=(keys := ["observation"])))
    return mps_ready(env, *transforms, device=env.device, normalize=keys or False, **statistics if keys else {})


def _pooled(settings: Settings, single: ReadyEnv) -> ReadyEnv:
    if settings.env_args:
        raise ValueError("EnvPool's envs take other arguments than Gymnasium's. Leave --envpool or --env-arg out.")
    env = mps_ready(functools.partial(_pool, settings.env.strip(), settings.envs), device=single.device)
    pooled, own = ({key: tuple(spec.shape) for key, spec in inputs_of(each).items()} for each in (env, single))
    if pooled != own:
        raise ValueError(
            f"EnvPool's {settings.env} observes {pooled} and Gymnasium's {own}, so the agent "
            "couldn't be evaluated or played. Leave --envpool out."
        )
    return env


def _pool(name: str, count: int) -> Any:
    try:
        import envpool
    except ImportError as error:
        raise ImportError("--envpool needs EnvPool. Run: pip install envpool") from error
    if name not in envpool.list_all_envs():
        raise ValueError(f"EnvPool has no {name}. Leave --envpool out, or choose one of envpool.list_all_envs().")
    return envpool.make_gymnasium(name, num_envs=count)
