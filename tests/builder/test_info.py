import gymnasium
import pytest
from kit import collecting, ready
from torchrl.envs import default_info_dict_reader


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
