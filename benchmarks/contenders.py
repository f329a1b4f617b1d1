"""Ways to collect a batch. Each takes a workload and a number of frames, and returns a function that collects one."""

import gymnasium
import numpy as np
import torch
from torchrl.collectors import Collector
from workloads import WORKLOADS, Atari

DEVICE = "mps"


def stock(workload, frames, policy_on="cpu", **options):
    env = workload.stock_env()
    batches = iter(Collector(env, workload.actor(env, policy_on), frames_per_batch=frames, **options))
    return lambda: next(batches)


def vector_env(workload):
    return gymnasium.vector.SyncVectorEnv([workload.gym] * workload.envs)


def pool(workload):
    """Processor time counts the pool's thread too."""
    import envpool

    return envpool.make_gymnasium(workload.name, num_envs=workload.envs, num_threads=1)


def ours(workload, frames, simulator=lambda workload: workload.simulator(), stats="fixed", device=DEVICE, **options):
    from mps_transforms import make_collector, mps_ready

    env = mps_ready(
        simulator(workload), *workload.transforms(), device=device, normalize=not workload.pixels, stats=stats
    )
    env.set_seed(0)
    return make_collector(env, workload.actor(env, device), frames_per_batch=frames, **options).next


def batched(workload, frames, processes=1, **options):
    """The batch that `num_envs=` makes."""
    from mps_transforms import make_collector, mps_ready

    options |= {"num_envs": workload.envs, "processes": processes, "normalize": True, "device": DEVICE, "seed": 0}
    env = mps_ready(workload.name, *workload.transforms(), **options)
    return make_collector(env, workload.actor(env, DEVICE), frames_per_batch=frames).next


def ale_vector_env(workload, threads=1):
    workload.gym().close()  # This registers ALE's ids.
    return gymnasium.make_vec(workload.name, workload.envs, num_threads=threads, repeat_action_probability=0)


def atari_pool(workload):
    import envpool

    name = workload.name.removeprefix("ALE/")
    return envpool.make_gymnasium(name, num_envs=workload.envs, num_threads=1, episodic_life=True, reward_clip=True)


def stable_baselines(workload, frames, batched="DummyVecEnv", **batching):
    """Its on-policy loop also runs the critic, which the others leave to the learner."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common import atari_wrappers, vec_env

    is_atari, steps = isinstance(workload, Atari), frames // workload.envs
    make = (lambda: atari_wrappers.AtariWrapper(workload.gym())) if is_atari else workload.gym
    env, options = getattr(vec_env, batched)([make] * workload.envs, **batching), {"device": "cpu", "seed": 0}
    if workload.pixels:
        model = PPO("CnnPolicy", vec_env.VecFrameStack(env, 4) if is_atari else env, n_steps=steps, **options)
    else:
        env, sizes = vec_env.VecNormalize(env, norm_reward=False), {"net_arch": [256] * workload.layers}
        if frames == 1:
            model = SAC("MlpPolicy", env, learning_starts=0, buffer_size=10_000, policy_kwargs=sizes, **options)
            _, callback = model._setup_learn(frames)
            return lambda: model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer)
        if workload.recurrent:
            sizes |= {"shared_lstm": True, "enable_critic_lstm": False}
        kind, name = (RecurrentPPO, "MlpLstmPolicy") if workload.recurrent else (PPO, "MlpPolicy")
        model = kind(name, env, n_steps=steps, policy_kwargs=sizes, **options)
    _, callback = model._setup_learn(frames)
    return lambda: model.collect_rollouts(model.env, callback, model.rollout_buffer, steps)


def by_hand(workload, frames):
    """The limit: the same network and simulator with no specs, keys or checks, and the batch in NumPy arrays."""
    envs, network = [workload.gym() for _ in range(workload.envs)], workload.network()
    current = np.stack([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    mean, std = (0, 1) if workload.pixels else (current.mean(0), np.ones(current.shape[1:]))
    reach = None if workload.pixels else envs[0].action_space.high

    @torch.inference_mode()
    def collect():
        batch = []
        for _ in range(frames // len(envs)):
            if workload.pixels:
                seen = current.copy()
                choice = torch.distributions.Categorical(logits=network(torch.from_numpy(seen)), validate_args=False)
                actions = choice.sample()
                actions, log_prob = actions.numpy(), choice.log_prob(actions).numpy()
            else:
                seen = ((current - mean) / std).astype(np.float32)
                loc, scale = (part.numpy() for part in network(torch.from_numpy(seen)))
                noise = np.random.standard_normal(loc.shape)
                squashed = np.tanh(loc + scale * noise)
                actions = squashed * reach
                log_prob = -(noise**2 / 2 + np.log(scale * reach * (1 - squashed**2 + 1e-6) * (2 * np.pi) ** 0.5)).sum(
                    -1
                )
            outcomes = [env.step(action) for env, action in zip(envs, actions, strict=True)]
            for index, (observation, _, terminated, truncated, _) in enumerate(outcomes):
                current[index] = envs[index].reset()[0] if terminated or truncated else observation
            batch.append((seen, actions, log_prob, [outcome[1:4] for outcome in outcomes]))
        return [np.stack(column) for column in zip(*batch, strict=True)]

    return collect


TORCHRLS_ENVS = set(WORKLOADS) - {"Pong, 8 envs"}

# The name, the function and its options, and the workloads that it runs (all, if none are named).
CONTENDERS = [
    ("Stock TorchRL, all on the CPU", stock, {}, ()),
    (
        "Stock TorchRL, actor on mps",
        stock,
        {"policy_on": DEVICE, "policy_device": DEVICE, "env_device": "cpu"},
        TORCHRLS_ENVS - {"LSTM"},  # It can't stack a recurrent state that is on two devices.
    ),
    ("mps-transforms", ours, {}, TORCHRLS_ENVS),
    ("mps-transforms, num_envs=", batched, {}, ("16 envs",)),
    ("mps-transforms, num_envs= and info=", batched, {"info": ["reward_survive", "is_success"]}, ("16 envs",)),
    ("mps-transforms, ALE's vector env", ours, {"simulator": ale_vector_env}, ("Pong, 8 envs",)),
    ("mps-transforms, EnvPool's Atari", ours, {"simulator": atari_pool}, ("Pong, 8 envs",)),
    ("mps-transforms, running statistics", ours, {"stats": "running"}, ("tutorial", "16 envs")),
    ("mps-transforms, vector env", ours, {"simulator": vector_env}, ("16 envs",)),
    ("mps-transforms, EnvPool", ours, {"simulator": pool}, ("16 envs",)),
    ("mps-transforms, all on the CPU", ours, {"device": "cpu"}, ("Pong", "one frame")),
    ("mps-transforms, lean=False", ours, {"lean": False}, TORCHRLS_ENVS),
    ("mps-transforms, actor on mps", ours, {"act_on": "device"}, TORCHRLS_ENVS),
    ("Stable-Baselines3", stable_baselines, {}, ()),
    ("Hand-written loop", by_hand, {}, ("tutorial", "own network", "16 envs", "Humanoid", "pixels")),
]
