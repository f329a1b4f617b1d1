import io

import pytest
import torch
from device import CPU, DEVICE
from kit import TUTORIAL, Wide, assert_acted_by, assert_close, linear_policy, ready
from tensordict import TensorDict
from torchrl.checkpoint import Checkpoint, StateDictCheckpointAdapter

from mps_transforms import make_collector, mps_ready

accelerator = pytest.mark.only_on("mps", "cuda")
both_sides = pytest.mark.parametrize("act_on", ["cpu", "device"])


@both_sides
def test_weights_given_to_an_update_go_into_the_policy(act_on):
    policy, other = linear_policy(), linear_policy()
    collector = make_collector(ready(), policy, act_on=act_on, frames_per_batch=8)
    collector.update_policy_weights_(TensorDict.from_module(other))
    assert_acted_by(other, collector.next())
    assert policy.module.weight.equal(other.module.weight)


@both_sides
def test_a_state_holds_current_weights_and_loads_on_the_other_device(act_on):
    actions, saved = [], None
    for device in (DEVICE, CPU, DEVICE):
        env, policy = mps_ready(TUTORIAL, device=device, normalize=True, stats_frames=20), linear_policy(device=device)
        collector = make_collector(env, policy, act_on=act_on, frames_per_batch=8)
        if saved is None:
            collector.next()
            policy.module.weight.data.normal_()
        else:
            collector.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        torch.save(collector.state_dict(), saved := io.BytesIO())
        assert b"mps" not in saved.getvalue()[:2000]
        env.set_seed(0)
        actions.append(policy(env.reset())["action"].cpu())
    assert_close(actions[1:], actions[:1] * 2)


@pytest.mark.parametrize("origin", [CPU, DEVICE], ids=["cpu", "device"])
@pytest.mark.parametrize(
    "give",
    [
        lambda c, other: c.update_policy_weights_(other),
        lambda c, other: c.update_policy_weights_(policy=other, worker_ids=0),
        lambda c, other: c.update_policy_weights_(weights=other.state_dict(), model_id="policy"),
        lambda c, other: c.update_policy_weights_(weights_dict={"policy": TensorDict.from_module(other)}),
        lambda c, other: c.update_policy_weights_(other.module, model_id="policy.module"),
        lambda c, other: c.receive_weights(other),
        lambda c, other: c.policy_weights.update_(TensorDict.from_module(other).data),
        lambda c, other: c.get_model("policy").load_state_dict(other.state_dict()),
        lambda c, other: c.getattr_policy("module").load_state_dict(other.module.state_dict()),
        lambda c, other: c.cascade_execute("policy.load_state_dict", other.state_dict()),
    ],
)
def test_every_way_to_give_weights_reaches_the_policy(give, origin):
    policy, other = linear_policy(), linear_policy(device=origin)
    collector = make_collector(ready(), policy, frames_per_batch=4)
    collector.next()
    give(collector, other)
    assert_acted_by(other, collector.next())
    assert policy.module.weight.cpu().equal(other.module.weight.cpu())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": linear_policy(3, CPU)}, ValueError, r"\('module', 'weight'\), of shape \(1, 3\)"),
        ({"weights": {}, "policy": {}}, ValueError, "Give the weights once"),
        ({"model_id": "critic"}, KeyError, "model_id='critic'"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(arguments, error, message):
    collector = make_collector(ready(), policy := linear_policy(), frames_per_batch=4)
    before = policy.module.bias.item()
    with pytest.raises(error, match=message):
        collector.update_policy_weights_(**arguments)
    assert policy.module.bias.item() == before


@pytest.mark.parametrize("payload", ["directory", "torch"])
@pytest.mark.parametrize("location", [None, DEVICE], ids=["as saved", "mapped"])
def test_torchrls_checkpoint_keeps_float64_statistics_whole(tmp_path, payload, location):
    env = ready(Wide(), normalize=True)
    collector = make_collector(env, policy := linear_policy(3), frames_per_batch=4)
    checkpoint = Checkpoint(env=env, policy=policy, collector=collector)
    for kind in (type(env), type(collector)):
        checkpoint.register_adapter(kind, StateDictCheckpointAdapter(payload_format=payload))
    expected, path = collector.state_dict(), checkpoint.save(tmp_path / "run")
    env.init_stats(7), collector.next()
    checkpoint.load(path, map_location=location)
    torch.testing.assert_close(env.state_dict(), expected["env_state_dict"], rtol=0, atol=0)
    assert collector.state_dict()["frames"] == 0
    assert expected["env_state_dict"]["transforms.0.loc"].dtype == torch.float64
