import pytest
import torch
from kit import Wide, linear_policy, ready
from torchrl.data import Unbounded

from mps_transforms import make_collector


class Huge(Wide):
    def __init__(self):
        super().__init__()
        self.observation_spec = self.observation_spec.clone().set("pixels", Unbounded((4, 84, 84), dtype=torch.uint8))


@pytest.mark.only_on("mps")
@pytest.mark.parametrize("options", [{}, {"num_collectors": 2}, {"storing_device": "cpu", "act_on": "device"}], ids=str)
def test_a_batch_past_the_limit_is_refused_before_it_is_collected(options):
    with pytest.raises(ValueError, match=r"'pixels' would have 2,257,920,000 elements.*frames_per_batch=76087 or less"):
        make_collector(env := ready(Huge()), linear_policy(3), frames_per_batch=80_000, **options)
    assert env.base_env.steps == 0
