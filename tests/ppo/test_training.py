import pytest
import torch
from device import DEVICE, traffic

from mps_transforms._ppo.settings import merged_settings
from mps_transforms._ppo.training import Training


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("preset", ["tutorial", "wide"])
def test_the_waits_of_a_whole_batch_with_its_checkpoint(env, preset):
    with Training(
        merged_settings({"env": env, "preset": preset, "envs": 4, "batch": 128, "minibatch": 16}), DEVICE
    ) as run:
        run.advance()
        with traffic() as spent:
            run.advance(), run.state()
    assert spent["waits"] <= 6


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_actor_follows_the_weights_and_the_running_statistics(workers):
    options = {"env": "Pendulum-v1", "preset": "wide", "envs": 2, "batch": 32, "workers": workers, "lr": 0.01}
    with Training(merged_settings(options), DEVICE) as run:
        norm = run.env.transform[0]
        before = norm.loc.clone()
        run.advance()
        loc, scale, batch = norm.loc.clone(), norm.scale.clone(), run._collector.next()
        cosine, sine, _ = (batch["next", "observation"].cpu() * scale + loc).unbind(-1)
        assert not loc.equal(before) and (cosine**2 + sine**2 - 1).abs().max() < 1e-5
        torch.testing.assert_close(batch["loc"], run.agent.net(batch["observation"])[0], atol=1e-4, rtol=1e-4)
