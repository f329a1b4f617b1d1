import sys

import gymnasium
import pytest

from mps_transforms._cli.play import render_frame, use_tracking_camera


@pytest.mark.parametrize(("name", "camera"), [("Hopper-v5", 0), ("InvertedPendulum-v5", -1)])
def test_the_camera_follows_a_robot_that_runs(name, camera):
    use_tracking_camera(env := gymnasium.make(name))
    assert env.unwrapped.mujoco_renderer.camera_id == camera


@pytest.mark.parametrize(("platform", "advises_egl"), [("linux", True), ("darwin", False)])
def test_a_mac_that_cannot_draw_is_not_told_to_use_egl(platform, advises_egl, monkeypatch):
    def render():
        raise RuntimeError("There is no display.")

    env = gymnasium.make("Hopper-v5")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="can't draw") as caught:
        patch.setattr(env, "render", render)
        patch.setattr(sys, "platform", platform)
        render_frame(env)
    assert ("MUJOCO_GL=egl" in str(caught.value)) == advises_egl
