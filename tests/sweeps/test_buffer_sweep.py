"""The stock transforms that are made for replay buffers give the CPU's numbers ahead of the cast."""

import pytest
import torch
from device import DEVICE
from kit import Wide, assert_on, assert_same
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import transforms as T

from mps_transforms import SafeDeviceCast, mps_ready

CASES = {  # The transform, and whether it takes whole trajectories.
    "ActionChunkTransform": (lambda: T.ActionChunkTransform(2), True),
    "BurnInTransform": (lambda: T.BurnInTransform([memory()], 2), True),
    "MultiStepTransform": (lambda: T.MultiStepTransform(3, 0.9), False),
    "NextStateReconstructor": (lambda: T.NextStateReconstructor(traj_key=None), False),
    "PolicyAgeFilter": (lambda: T.PolicyAgeFilter(3, 1), False),
    "RandomCropTensorDict": (lambda: T.RandomCropTensorDict(3), True),
    "Reward2GoTransform": (lambda: T.Reward2GoTransform(0.9, out_keys=["reward_to_go"]), False),
}
ONLY_FOR_BUFFERS = ["BurnInTransform", "MultiStepTransform", "RandomCropTensorDict", "Reward2GoTransform"]


def memory():
    return TensorDictModule(torch.nn.PReLU(dtype=torch.float64), ["action"], ["memory"])


@pytest.mark.parametrize("name", [name for name in CASES if hasattr(T, name)])
def test_the_samples_are_the_cpus(name):
    make, whole = CASES[name]
    data = Wide().rollout(20, break_when_any_done=False).set("policy_version", torch.arange(20) // 5)

    def sample(*casts):
        torch.manual_seed(0)
        buffer = ReplayBuffer(storage=LazyTensorStorage(20), transform=T.Compose(make(), *casts))
        buffer.extend(data.clone().reshape(4, 5) if whole else data.clone())
        return buffer.sample(6)

    ours = sample(SafeDeviceCast(DEVICE))
    assert_on(ours)
    assert_same(ours, sample())


@pytest.mark.parametrize("name", ONLY_FOR_BUFFERS)
def test_one_that_cannot_work_in_an_env_is_refused_by_name(name):
    env = mps_ready(Wide(), device=DEVICE)
    for add in (env.append_transform, lambda transform: mps_ready(env, transform)):
        with pytest.raises(ValueError, match=rf"{name} works on whole trajectories.*ReplayBuffer"):
            add(CASES[name][0]())
    assert_on(env.rollout(2))
