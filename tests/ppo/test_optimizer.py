import torch
from device import DEVICE
from kit import assert_close
from torch import nn

from mps_transforms._ppo.agent import FlatAdam


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def test_it_steps_saves_and_loads_as_adam_with_clipping_does():
    theirs, ours, inputs = network(), network().to(DEVICE), torch.randn(8, 3)
    adam = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-3)
    flat = FlatAdam(list(ours.parameters()), 0.01, epsilon=1e-3)
    for gain in (0.01, 100, 1, 100):
        adam.zero_grad()
        (theirs(inputs).square().mean() * gain).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adam.step()
        flat.minimize(ours(inputs.to(DEVICE)).square().mean() * gain)
        state, flat = flat.state_dict(), FlatAdam(list(ours.parameters()), 0.01, epsilon=1e-3)
        flat.load_state_dict(state)
    assert_close(ours.state_dict(), theirs.state_dict(), check_device=False)
    assert_close(flat.state_dict()["state"], adam.state_dict()["state"], check_device=False)
