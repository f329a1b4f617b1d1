import gc

import pytest
from device import DEVICE, START_METHOD
from kit import (
    Wide,
    assert_on,
    ready,
    tutorial_env,
)
from torchrl.envs import (
    Compose,
    ParallelEnv,
    RewardScaling,
    StepCounter,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)

from mps_transforms import make_collector


@pytest.mark.parametrize("wrap", [ready, lambda env, *transforms: TransformedEnv(env, Compose(*transforms))])
def test_the_users_env_shares_running_statistics_and_later_transforms(wrap):
    running = VecNormV2(in_keys=["observation"])
    env = wrap(tutorial_env(), running, StepCounter())
    collector = make_collector(env, frames_per_batch=20, device=DEVICE)
    before = env.transform[0].loc["observation"].clone()
    env.append_transform(RewardScaling(loc=-5, scale=0))
    assert collector.next()["next", "reward"].lt(-4.9).all()
    assert not env.transform[0].loc["observation"].equal(before) and running.container is env
    check_env_specs(env)


@pytest.mark.processes
def test_a_second_collector_on_the_same_env_works_and_the_last_shutdown_closes_it():
    env = ready(ParallelEnv(2, Wide, mp_start_method=START_METHOD))
    collector = make_collector(env, frames_per_batch=4, total_frames=4)
    list(collector)
    collector = make_collector(env, frames_per_batch=4)
    gc.collect()
    make_collector(env, frames_per_batch=4).shutdown()
    assert not env.is_closed
    assert_on(collector.next())
    collector.shutdown()
    assert env.is_closed
