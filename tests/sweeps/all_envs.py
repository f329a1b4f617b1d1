"""The env sweep. `make sweep` runs this file, which tries every env and prints the table in docs/tested.md."""

import functools
import importlib
import sys
import traceback
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import gymnasium
import numpy as np
import torch
from device import DEVICE
from gymnasium import spaces
from sweep import assert_matches_stock, with_narrow_inputs
from tensordict import TensorDict, lazy_stack
from torchrl import envs
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded

from mps_transforms import mps_ready


class Spaces(gymnasium.Env):
    """Emits samples of any observation space, and rewards by the action that it gets."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward = float(np.sum(spaces.flatten(self.action_space, action) * 0.3))
        return self.observation_space.sample(), reward, bool(self.np_random.random() < 0.3), False, {}


class Unlike(envs.EnvBase):
    """Two agents of different sizes in a lazy stack, and a text leaf."""

    def __init__(self):
        super().__init__()
        eyes = [Composite(eye=Unbounded(size, dtype=torch.float64)) for size in (2, 3)]
        arms = [Composite(action=Bounded(-1, 1, (size,), dtype=torch.float64)) for size in (1, 2)]
        self.observation_spec = Composite(agents=torch.stack(eyes), news=NonTensor(example_data="none"))
        self.full_action_spec = Composite(agents=torch.stack(arms))
        self.done_spec = Categorical(2, (1,), dtype=torch.bool)

    def _observe(self, values, done=False):
        eyes = [TensorDict(eye=value + torch.rand(2 + i, dtype=torch.float64)) for i, value in enumerate(values)]
        return TensorDict(agents=lazy_stack(eyes), news=f"done is {done}", done=torch.tensor([done]))

    def _reset(self, tensordict):
        return self._observe([0, 0])

    def _step(self, tensordict):
        pushes = [agent["action"].sum() for agent in tensordict["agents"]]
        assert all(push.dtype == torch.float64 and push.is_cpu for push in pushes)
        return self._observe(pushes, bool(pushes[0] > 0.3)).set("reward", torch.ones(1))

    def _set_seed(self, seed):
        pass


def box(*shape):
    return spaces.Box(-1, 1, shape, np.float64)


def custom(observation_space, action_space, **kwargs):
    return lambda: envs.GymWrapper(Spaces(observation_space, action_space), **kwargs)


def gym_family(package):
    """The newest version of each Gymnasium env whose code is in `package`."""
    specs = [spec for spec in gymnasium.registry.values() if f"gymnasium.envs.{package}" in str(spec.entry_point)]
    newest = {spec.name: spec.id for spec in sorted(specs, key=lambda spec: spec.version)}
    return {name: functools.partial(envs.GymEnv, name) for name in newest.values()}


def zoo(task, maker="parallel_env", **kwargs):
    return lambda: envs.PettingZooWrapper(getattr(importlib.import_module(task), maker)(), **kwargs)


def robotics(name):
    def make():
        gymnasium.register_envs(importlib.import_module("gymnasium_robotics"))
        return envs.GymEnv(name, max_episode_steps=5)

    return make


def minigrid():
    wrappers = importlib.import_module("minigrid.wrappers")
    return envs.GymWrapper(wrappers.ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-5x5-v0")))


def robot(name, **kwargs):
    return lambda: getattr(envs, name)(backend="mujoco", max_episode_steps=5, **kwargs)


def pole():
    return envs.GymEnv("InvertedPendulum-v5")


def masked_taxi():
    taxi = envs.GymEnv(next(name for name in gym_family("toy_text") if "Taxi" in name))
    mask = Composite(action_mask=Categorical(2, (6,), dtype=torch.int8))
    taxi.set_info_dict_reader(envs.default_info_dict_reader(["action_mask"], spec=mask))
    return envs.TransformedEnv(taxi, envs.Compose(envs.DTypeCastTransform(torch.int8, torch.bool), envs.ActionMask()))


DM_CONTROL = (
    "acrobot-swingup ball_in_cup-catch cartpole-balance cheetah-run finger-spin hopper-hop humanoid-walk walker-walk"
)

FAMILIES = {
    "MuJoCo": gym_family("mujoco"),
    "Classic control": gym_family("classic_control"),
    "Toy text": gym_family("toy_text") | {"Blackjack-v1": lambda: "Blackjack-v1"},  # Stock TorchRL needs it flattened.
    "Box2D": gym_family("box2d"),
    "Atari": {
        "Pong": lambda: envs.GymEnv("ALE/Pong-v5"),
        "Breakout": lambda: envs.GymEnv("ALE/Breakout-v5", frame_skip=4),
        "Seaquest (RAM)": lambda: envs.GymEnv("ALE/Seaquest-v5", obs_type="ram"),
    },
    "Goal envs": {name: robotics(name) for name in ("PointMaze_UMaze-v3", "AntMaze_UMaze-v5")},
    "dm_control": {task: functools.partial(envs.DMControlEnv, *task.split("-")) for task in DM_CONTROL.split()},
    "PettingZoo": {
        "pistonball": zoo("pettingzoo.butterfly.pistonball_v6"),
        "multiwalker": zoo("pettingzoo.sisl.multiwalker_v10"),
        "simple_spread": zoo("mpe2.simple_spread_v4"),
        "tictactoe (turns, masks)": zoo("pettingzoo.classic.tictactoe_v3", "env", use_mask=True, done_on_any=True),
    },
    "VMAS": {
        "balance": lambda: envs.VmasEnv("balance", num_envs=3, max_steps=5),
        "simple_crypto (unlike agents)": lambda: envs.VmasEnv(
            "simple_crypto", num_envs=2, group_map=envs.MarlGroupMapType.ALL_IN_ONE_GROUP
        ),
    },
    "TorchRL": {
        "PendulumEnv": envs.PendulumEnv,
        "TicTacToeEnv": envs.TicTacToeEnv,
        "ToyVLAEnv (text)": lambda: envs.ToyVLAEnv(batch_size=[2]),
        "ChessEnv": lambda: envs.ChessEnv(include_san=True),
        "ChessEnv (stateless)": lambda: envs.ChessEnv(stateful=False, include_fen=True),
        "FinancialRegimeEnv": lambda: envs.FinancialRegimeEnv(),
        **{name: robot(name) for name in ("AntEnv", "HumanoidEnv", "SatelliteEnv", "Walker2dEnv")},
        "HopperEnv (float64)": robot("HopperEnv", dtype=torch.float64),
    },
    "Others": {
        "OpenSpiel tic_tac_toe (masks)": lambda: envs.OpenSpielEnv("tic_tac_toe"),
        "Level-based foraging": lambda: envs.LBForagingEnv("Foraging-8x8-2p-2f-v3"),
        "MiniGrid DoorKey (image only)": minigrid,
        "mo-hopper-v5 (vector reward)": lambda: envs.MOGymEnv("mo-hopper-v5"),
    },
    "Shapes": {
        "goal dict": custom(
            spaces.Dict({name: box(3) for name in ("observation", "achieved_goal", "desired_goal")}), box(2)
        ),
        "nested dict": custom(
            spaces.Dict(arm=spaces.Dict(angle=box(2), grip=spaces.Discrete(3))), spaces.Dict(push=box(1), turn=box(2))
        ),
        "tuple": custom(spaces.Tuple([box(2), box(2)]), spaces.Discrete(3)),
        "multi-discrete": custom(
            spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 4]), categorical_action_encoding=True
        ),
        "multi-binary": custom(spaces.MultiBinary(3), spaces.MultiBinary(2)),
        "scalar": custom(box(), box()),
        "no elements": custom(spaces.Dict(some=box(2), none=box(0)), box(1)),
        "float16": custom(spaces.Box(-1, 1, (2,), np.float16), spaces.Box(-1, 1, (2,), np.float16)),
        "varying length": custom(spaces.Dict(items=spaces.Sequence(box(2), stack=True)), box(1)),
        "text space": custom(spaces.Dict(eye=box(2), news=spaces.Text(5)), box(1)),
        "masked": masked_taxi,
        "info keys": lambda: envs.GymEnv("HalfCheetah-v5").auto_register_info_dict(),
        "frame_skip": lambda: envs.GymEnv("Pendulum-v1", frame_skip=3),
        "auto-reset": lambda: envs.GymEnv("InvertedPendulum-v5", auto_reset=True),
        "vector env": lambda: envs.GymWrapper(
            gymnasium.make_vec("InvertedPendulum-v5", 3, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
        ),
        "batch of batches": lambda: envs.SerialEnv(2, lambda: envs.SerialEnv(2, pole)),
        "batch without buffers": lambda: envs.SerialEnv(2, pole, use_buffers=False),
        "unlike agents with text": Unlike,
    },
}


def check(make):
    def stock():
        env = make()
        env = (
            envs.GymWrapper(gymnasium.wrappers.FlattenObservation(gymnasium.make(env))) if isinstance(env, str) else env
        )
        return with_narrow_inputs(env)

    assert_matches_stock(stock, lambda: mps_ready(make(), device=DEVICE))


def main(wanted):
    warnings.simplefilter("ignore")
    rows, failures = [], 0
    for family, members in FAMILIES.items():
        outcomes = {"passes": [], "fails": []}
        for name, make in members.items():
            if wanted and not {family, name} & wanted:
                continue
            try:
                check(make)
                outcomes["passes"].append(name)
            except Exception:
                print(f"--- {name}\n{traceback.format_exc()}", file=sys.stderr)
                outcomes["fails"].append(name)
        failures += len(outcomes["fails"])
        rows.append(f"| {family} | {', '.join(outcomes['passes'])} | {', '.join(outcomes['fails']) or 'none'} |")
    print("| Family | Passes | Fails |", "| --- | --- | --- |", *rows, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(set(sys.argv[1:])))
