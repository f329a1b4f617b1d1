import pytest
from kit import MM_ERROR, Wide, acting, assert_acted_by, assert_on, leaves, ready, tutorial_actor
from tensordict.nn import TensorDictModule
from torch import nn

from mps_transforms import make_collector

accelerator = pytest.mark.only_on("mps", "cuda")
both_sides = pytest.mark.parametrize("act_on", ["cpu", "device"])


@accelerator
def test_a_policy_that_fails_in_the_words_of_a_macs_matrix_product_is_told_to_act_on_the_device():
    def multiply(observation):
        raise RuntimeError(MM_ERROR)

    with pytest.raises(RuntimeError, match="act_on='device'"):
        make_collector(ready(), acting(multiply), frames_per_batch=4).next()


def test_a_policy_input_that_the_env_lacks_lists_the_keys():
    with pytest.raises(ValueError, match=r"'pixels'.*'observation'.*in_keys"):
        make_collector(Wide, TensorDictModule(nn.Identity(), ["pixels"], ["action"]), frames_per_batch=4)


def test_the_tutorials_lazy_actor_gives_the_same_keys_on_both_sides():
    layouts = []
    for act_on in ("cpu", "device"):
        env = ready(normalize=True)
        policy = tutorial_actor(env)
        batch = make_collector(env, policy, act_on=act_on, frames_per_batch=20).next()
        assert_on(batch)
        assert_acted_by(policy, batch, "loc")
        layouts.append({key: (leaf.dtype, leaf.shape) for key, leaf in leaves(batch).items()})
    assert layouts[0] == layouts[1] and "action_log_prob" in layouts[0]
