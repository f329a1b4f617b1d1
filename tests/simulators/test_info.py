import gymnasium
import pytest
import torch
from kit import collecting, ready
from torchrl.envs import GymWrapper, ParallelEnv, PendulumEnv, check_env_specs, default_info_dict_reader
from walk import Walk


class Telling(gymnasium.Wrapper):
    def __init__(self, info):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.info = info

    def reset(self, **options):
        return self.env.reset(**options)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], dict(self.info)


INFO = {
    "won": True,
    "lives": 3,
    "speed": 0.5,
    "goal": [1.0, 2.0],
    "more": {"level": 2},
    "name": "a",
    "none": None,
    "_x": 1,
}


def test_pythons_numbers_flags_lists_and_dicts_are_read():
    with collecting(ready(Telling(INFO)).auto_register_info_dict()) as collector:
        last = collector.next()["next"][-1].exclude("observation", "reward", "done", "terminated", "truncated")
    found = {key: value.tolist() for key, value in last.items(True, True)}
    assert found == {"won": True, "lives": 3, "speed": 0.5, "goal": [1, 2], ("more", "level"): 2}


def test_also_by_torchrls_own_reader():
    env = ready(Telling(INFO)).set_info_dict_reader(default_info_dict_reader(["won"]))
    assert env.rollout(2)["next", "won"].tolist() == [1, 1]


def test_text_that_is_asked_for_and_a_number_that_would_lose_its_fraction_are_named():
    with pytest.raises(ValueError, match="'name' holds no numbers"):
        ready(Telling(INFO)).set_info_dict_reader(default_info_dict_reader(["name"])).rollout(2)
    env = ready(game := Telling({"lives": 3})).auto_register_info_dict()
    game.info = {"lives": 2.5}
    with pytest.raises(ValueError, match=r"'lives' was a torch\.int64"):
        env.rollout(2)


def vector_env(mode):
    return gymnasium.vector.SyncVectorEnv([Walk] * 2, autoreset_mode=mode)


SOURCES = {
    "one env": (lambda: Walk, {}),
    "a batch": (lambda: Walk, {"num_envs": 2}),
    "helpers": (lambda: Walk, {"num_envs": 2, "processes": 2}),
    "TorchRL's envs": (lambda: lambda: GymWrapper(Walk()), {"num_envs": 2}),
    "a ParallelEnv": (lambda: ParallelEnv(1, lambda: GymWrapper(Walk())), {}),
    "a vector env": (lambda: vector_env("NextStep"), {}),
}
NAMED = ["steps", "is_success", ("result", "score")]


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("name", SOURCES)
def test_named_entries_belong_to_their_step_and_are_nan_where_it_lacks_them(name):
    source, options = SOURCES[name]
    env = ready(source(), info=NAMED, normalize=True, **options)
    check_env_specs(env)
    count = env.numel()
    with collecting(env, frames_per_batch=6 * count, lean=True) as collector:
        seen = [collector.next(), env.rollout(6, break_when_any_done=False)]
    for data in seen:
        info, done = data["next", "info"].cpu(), data["next", "done"].cpu()
        assert {(leaf.shape, leaf.dtype) for leaf in info.values(True, True)} == {(done.shape, torch.float32)}
        assert info["steps"].flatten().tolist() == [1, 2, 3] * 2 * count
        assert torch.equal(info["is_success"] == 1, done) and torch.equal(info["is_success"].isnan(), ~done)
        assert torch.equal(info["result", "score"] == 7.5, done)


class Quiet(gymnasium.Wrapper):
    """Reports no text, which TorchRL's own reader of a vector env that resets itself can't take."""

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"steps": info["steps"]}


def test_a_vector_env_that_resets_itself_gives_the_last_info_to_the_last_step():
    source = gymnasium.vector.SyncVectorEnv([lambda: Quiet(Walk())] * 2, autoreset_mode="SameStep")
    outcome = ready(source, info="steps").rollout(6, break_when_any_done=False)["next"]
    assert outcome["info", "steps"].flatten().tolist() == [1, 2, 3] * 4


def test_a_second_call_replaces_the_named_entries():
    env = ready(ready(Walk, info=NAMED), info="steps")
    assert list(env.rollout(2)["next", "info"].keys()) == ["steps"]


@pytest.mark.usefixtures("start_method")
@pytest.mark.parametrize("name", ["one env", "helpers", "a vector env"])
@pytest.mark.parametrize(("entry", "message"), [("mood", "'mood' must be one number"), ("result", "'result', 'score'")])
def test_a_named_entry_that_is_no_number_is_refused_by_name(name, entry, message):
    source, options = SOURCES[name]
    with pytest.raises(ValueError, match=message):
        ready(source(), info=[entry], **options).rollout(3)


def test_what_info_can_not_do_is_refused():
    with pytest.raises(ValueError, match="a PendulumEnv has none"):
        ready(PendulumEnv(), info="steps")
    with pytest.raises(ValueError, match="comes from info="):
        ready(Walk, info="steps", normalize=[("info", "steps")])
    for name in ("a batch", "TorchRL's envs"):
        source, options = SOURCES[name]
        with pytest.raises(ValueError, match="info="):
            ready(source(), **options).auto_register_info_dict()
