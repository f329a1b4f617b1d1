import sys

from kit import ready
from torchrl import envs
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, StepCounter


class ManyKeys(EnvBase):
    def __init__(self, count):
        super().__init__()
        self.observation_spec = Composite({f"sensor{index}": Unbounded(2) for index in range(count)})
        self.action_spec = Unbounded(1)

    def _reset(self, tensordict):
        return self.observation_spec.rand()

    def _step(self, tensordict):
        return self._reset(None).update(self.full_reward_spec.zero()).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


def test_the_work_grows_in_proportion_to_the_keys():
    def calls(count):
        made = 0

        def note(frame, event, argument):
            nonlocal made
            made += event == "call"

        simulator = ManyKeys(count)
        sys.setprofile(note)
        try:
            env = ready(ready(simulator, StepCounter(), normalize=True), normalize=True)
            env.load_state_dict(env.state_dict())
            env.rollout(2)
        finally:
            sys.setprofile(None)
        assert len(env.transform) == count + 2
        return made

    calls(2)
    assert calls(200) < 11 * calls(20)


def test_a_stock_cast_that_has_no_keys_of_its_own_can_be_anywhere_in_the_stack():
    stack = envs.Compose(envs.DoubleToFloat(), envs.RewardSum())
    env = ready(envs.TransformedEnv(envs.GymEnv("InvertedDoublePendulum-v5"), stack), normalize=True)
    assert any(isinstance(each, envs.ObservationNorm) and each.in_keys == ["observation"] for each in env.transform)
