import gymnasium
import pytest

from mps_transforms._cli.video import follow_the_robot


@pytest.mark.parametrize(("name", "camera"), [("Hopper-v5", 0), ("InvertedPendulum-v5", -1)])
def test_the_camera_follows_a_robot_that_runs(name, camera):
    follow_the_robot(env := gymnasium.make(name))
    assert env.unwrapped.mujoco_renderer.camera_id == camera
