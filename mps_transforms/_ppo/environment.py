"""Build the TorchRL envs on which the `ppo` command trains and evaluates.

Each is a `ReadyEnv`, which `mps_ready` builds: its simulator and transforms run on the CPU, and its data arrives on
the device as float32. Given a `ReadyEnv`, `mps_ready` adds transforms and normalisation to that env.
`norm_options` are the arguments of `mps_ready` for the normaliser's statistics. `stats` is "fixed", "running" or
an env to share statistics with, and `stats_frames` is the number of random frames that calibrate them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torchrl.data import Bounded, MultiOneHot, OneHot
from torchrl.envs import DTypeCastTransform, RewardSum

from .. import ReadyEnv, mps_ready
from .networks import input_specs, is_image
from .settings import Settings, make_gym_env

STATS_FRAMES = 1000
"""The number of frames from which the normaliser's first statistics are estimated."""


def make_train_env(settings: Settings, device: torch.device, processes: Any = 1, **norm_options: Any) -> ReadyEnv:
    """Build a seeded batch of `settings.envs` envs, divided among `processes` processes (a number or "auto")."""
    env = _make_single_env(settings, device)  # A batch needs this too, since it checks the spaces.
    if settings.envpool:
        env = _make_envpool_env(settings, env)
    elif settings.envs > 1:
        make_sub_env = functools.partial(make_gym_env, settings.env, settings.env_args)
        env = mps_ready(make_sub_env, device=device, num_envs=settings.envs, processes=processes)
    env.set_seed(settings.seed)
    norm_options.setdefault("stats_frames", STATS_FRAMES)
    return _add_transforms(env, norm_options)


def make_eval_env(settings: Settings, device: torch.device, render: bool = False, **norm_options: Any) -> ReadyEnv:
    """Build one env to evaluate on. With `render`, its `render()` returns an RGB image."""
    env = _make_single_env(settings, device)
    if render:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ValueError(f"{settings.env} draws no pictures: it has no render mode 'rgb_array'. Leave --video out.")
        env_args = {**settings.env_args, "render_mode": "rgb_array"}
        env = mps_ready(make_gym_env(settings.env, env_args), device=device)
    return _add_transforms(env, norm_options)


def check_spaces(env: ReadyEnv, name: str) -> None:
    """Raise if PPO's networks can't take the observations or produce the actions of `env`, which is called `name`."""
    for key, spec in input_specs(env).items():
        if spec.dtype is None or -1 in spec.shape:
            raise ValueError(f"{name}'s {key!r} is text or varies in size. Leave it out, with FilterObservation.")
    action = env.action_spec_unbatched
    is_one_hot = type(action) is OneHot  # This excludes its subclass `MultiOneHot`, which must be a vector.
    is_vector = isinstance(action, Bounded | MultiOneHot) and action.ndim == 1
    if not (is_one_hot or is_vector):
        raise ValueError(f"{name}'s action is neither a bounded vector nor choices. Try Hopper-v5 or CartPole-v1.")


def _make_single_env(settings: Settings, device: torch.device) -> ReadyEnv:
    env = mps_ready(make_gym_env(settings.env, settings.env_args), device=device)
    check_spaces(env, settings.env)
    return env


def _add_transforms(env: ReadyEnv, norm_options: dict[str, Any]) -> ReadyEnv:
    """Sum each episode's rewards, and normalise the floating-point observations that aren't images."""
    specs = input_specs(env)
    transforms = [RewardSum()]
    norm_keys = [key for key, spec in specs.items() if spec.dtype.is_floating_point and not is_image(spec)]
    if not norm_keys and list(specs) == ["observation"] and specs["observation"].ndim == 1:
        # The only observation is a vector of integers, such as a one-hot state. Normalise it too, as float32.
        norm_keys = ["observation"]
        transforms.append(DTypeCastTransform(specs["observation"].dtype, torch.float32, in_keys=norm_keys))
    if not norm_keys:
        return mps_ready(env, *transforms, device=env.device, normalize=False)
    return mps_ready(env, *transforms, device=env.device, normalize=norm_keys, **norm_options)


def _make_envpool_env(settings: Settings, gym_env: ReadyEnv) -> ReadyEnv:
    """Build EnvPool's version of the env. It must observe what `gym_env` does, since evaluation uses Gymnasium's."""
    if settings.env_args:
        raise ValueError("EnvPool's envs take other arguments than Gymnasium's. Leave --envpool or --env-arg out.")
    env = mps_ready(functools.partial(_make_pool, settings.env.strip(), settings.envs), device=gym_env.device)
    pool_shapes = _observation_shapes(env)
    gym_shapes = _observation_shapes(gym_env)
    if pool_shapes != gym_shapes:
        raise ValueError(
            f"EnvPool's {settings.env} observes {pool_shapes} and Gymnasium's {gym_shapes}, so the agent "
            "couldn't be evaluated or played. Leave --envpool out."
        )
    return env


def _observation_shapes(env: ReadyEnv) -> dict[Any, tuple[int, ...]]:
    return {key: tuple(spec.shape) for key, spec in input_specs(env).items()}


def _make_pool(env_id: str, num_envs: int) -> Any:
    try:
        import envpool
    except ImportError as error:
        raise ImportError("--envpool needs EnvPool. Run: pip install envpool") from error
    if env_id not in envpool.list_all_envs():
        raise ValueError(f"EnvPool has no {env_id}. Leave --envpool out, or choose one of envpool.list_all_envs().")
    return envpool.make_gymnasium(env_id, num_envs=num_envs)
