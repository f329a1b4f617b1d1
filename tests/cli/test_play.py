import contextlib
import io
import sys

import imageio.v2 as imageio
import pytest
import torch
from device import NAME
from PIL import Image

from mps_transforms import load_policy
from mps_transforms._cli import play
from mps_transforms._cli.main import main


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, and the last line that its training printed."""
    folder = str(tmp_path_factory.mktemp("run"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["ppo", "--env", "CartPole-v1", "--device", NAME, "--frames", "64", "--out", folder]) == 0
    return folder, printed.getvalue().splitlines()[-1]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")


def test_it_repeats_the_evaluation_of_the_run(trained, capsys):
    assert main(["play", trained[0]]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == trained[1] and len(lines) == 11 and lines[0].startswith("Episode 1: return ")


@pytest.mark.processes
@pytest.mark.parametrize("name", ["-my run.GIF", "-my run.mp4"])
def test_a_video_runs_in_real_time(name, trained, tmp_path, capsys):
    assert main(["play", trained[0], "--episodes", "2", f"--video={name}"]) == 0
    seconds = 2 * float(capsys.readouterr().out.split()[-1]) / 50
    (file,) = tmp_path.iterdir()
    if name.endswith("GIF"):
        with Image.open(file) as image:
            size, length = (
                image.size,
                sum(image.seek(i) or image.info["duration"] for i in range(image.n_frames)) / 1000,
            )
    else:
        with imageio.get_reader(file) as reader:
            size, length = (reader.get_meta_data()[key] for key in ("size", "duration"))
    assert (file.name, size) == (name, (600, 400)) and length == pytest.approx(seconds, abs=0.05)


@pytest.mark.parametrize(
    ("file", "missing", "message"),
    [
        ("a.avi", "", "neither .gif nor .mp4"),
        ("no/a.gif", "", "folder that exists"),
        ("a.mp4", "imageio_ffmpeg", "pip install imageio-ffmpeg"),
        ("a.gif", "pygame", "pip install"),
        ("a.gif", "", "at most 2 frames"),
    ],
)
def test_what_cannot_be_recorded_is_one_line_and_leaves_no_file(
    file, missing, message, trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(play, "MAX_GIF_FRAMES", 2)
    assert main(["play", trained[0], "--video", file]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["policy.pt2", "policy.onnx"])
def test_an_export_takes_the_action_that_is_played(trained, name, monkeypatch):
    import onnxruntime

    assert main(["play", trained[0], "--export", name]) == 0
    env, policy = load_policy(trained[0], "cpu")
    env.set_seed(0), (raw := env.base_env.reset()["observation"][None]), env.set_seed(0)
    if name.endswith("pt2"):
        action = torch.export.load(name).module()(observation=raw)
    else:
        (action,) = onnxruntime.InferenceSession(name).run(None, {"observation": raw.numpy()})
    assert action[0].tolist() == policy(env.reset())["action"].tolist()


def test_another_format_is_refused(trained, capsys):
    assert main(["play", trained[0], "--export", "policy.pt"]) == 1 and "policy.pt2" in capsys.readouterr().err
