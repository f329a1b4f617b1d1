"""An env's own `step` and `reset` run wherever a stock program would call them."""

import pytest
import torch
from device import DEVICE
from kit import Wide, collecting, ready
from torchrl.envs import DoubleToFloat, StepCounter, TransformedEnv

from mps_transforms import install


class Own(Wide):
    def step(self, tensordict):
        tensordict["action"] = torch.zeros_like(tensordict["action"])
        return super().step(tensordict).set(("next", "reward"), torch.ones(1, dtype=torch.float64))

    def reset(self, tensordict=None, **options):
        self.resets = getattr(self, "resets", 0) + 1
        return super().reset(tensordict, **options)


@pytest.mark.parametrize("transforms", [(), (StepCounter,)])
def test_a_rollout_runs_them_once(transforms):
    data = ready(simulator := Own(), *(make() for make in transforms)).rollout(12, break_when_any_done=False)
    assert data["next", "reward"].eq(1).all() and data["action"].eq(0).all()
    assert (simulator.steps, simulator.resets) == (12, 3)


@pytest.mark.only_on("mps")
def test_so_does_one_under_the_switch_with_a_patch_around_them():
    with install():
        env = Own().to(DEVICE)
    stock = env.step
    env.step = lambda data: stock(data).apply(lambda x: x * 2 if x.is_floating_point() and x.shape == (1,) else x)
    assert env.rollout(3)["next", "reward"].flatten().tolist() == [2] * 3 and env.steps == 3


def test_a_stock_wrapper_goes_past_them_here_too():
    assert ready(TransformedEnv(Own())).rollout(3)["next", "reward"].lt(1).all()


def test_a_step_that_includes_the_reset_is_kept():
    class Both(Wide):
        def step_and_maybe_reset(self, tensordict):
            stepped, following = super().step_and_maybe_reset(tensordict)
            return stepped.set(("next", "reward"), torch.ones(1, dtype=torch.float64)), following

    with collecting(Both()) as collector:
        assert collector.next()["next", "reward"].eq(1).all()


def test_a_patch_of_a_ready_env_counts_from_the_next_batch_until_it_is_removed():
    env = ready(Wide(), StepCounter())
    with collecting(env) as collector:
        collector.next()
        env.step = lambda data, stock=env.step: stock(data).set(("next", "reward"), torch.ones(1, device=DEVICE))
        patched = collector.next()
        del env.step
        assert patched["next", "reward"].eq(1).all() and collector.next()["next", "reward"].lt(1).all()
    assert patched["step_count"].flatten().tolist() == [4, 0, 1, 2]


def test_a_subclass_of_a_cast_does_not_give_way():
    class Shifting(DoubleToFloat):
        def _apply_transform(self, value):
            return super()._apply_transform(value) + 1

    assert ready(Wide(), Shifting()).rollout(2)["next", "reward"].gt(1).all()
