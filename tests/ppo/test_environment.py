import torch
from device import DEVICE

from mps_transforms._ppo.environment import STATS_FRAMES, make_env, update_statistics


def test_the_running_statistics_are_those_of_all_frames():
    env = make_env("InvertedPendulum-v5", DEVICE, count=2, stats_frames=20)
    norm, noise = env.transform[0], torch.randn(STATS_FRAMES, 4, dtype=torch.float64)
    seen = [norm.loc + norm.scale * (noise - noise.mean(0)) / noise.std(0, correction=0)]
    for index in range(3):
        seen.append(index + (index + 1) * torch.randn(300, 4, dtype=torch.float64))
        update_statistics(env, ((seen[-1] - norm.loc) / norm.scale).float().view(2, 150, 4).to(DEVICE), 300 * index)
    expected = torch.std_mean(torch.cat(seen), 0, correction=0)
    torch.testing.assert_close((norm.scale.flatten(), norm.loc.flatten()), expected, rtol=1e-4, atol=1e-5)
