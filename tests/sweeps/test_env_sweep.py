"""One env of each shape. `make sweep` runs them all."""

import pytest
from all_envs import FAMILIES, check

ENVS = {name: make for family in FAMILIES.values() for name, make in family.items()}
SHAPES = ["Hopper-v5", "CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "simple_spread", "tictactoe (turns, masks)"]


@pytest.mark.parametrize("name", [*SHAPES, "PendulumEnv", "TicTacToeEnv", *FAMILIES["Shapes"]])
def test_the_env_matches_its_cpu_rollout_with_both_kinds_of_actor(name):
    check(ENVS[name])
