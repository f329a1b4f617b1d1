"""The `play` command: run the policy that `ppo` has trained, and print its returns.

It can also record the episodes as a GIF or an MP4, and export the policy as a `torch.export` or ONNX file.
The env is a TorchRL env that passes `render`, `metadata` and `unwrapped` on to its Gymnasium env.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from .._export.export_policy import export_policy
from .._ppo.load_policy import EVAL_EPISODES, play_episodes, read_run, restore_env_and_policy, summarize
from .._ppo.run_folder import BEST_FILE
from .._ppo.settings import Settings
from .arguments import output_file, seed, whole_number

SUMMARY = "Play episodes with a policy that ppo has trained, and print their returns. Optionally record or export it."

MAX_FPS = 30
"""If an env has more steps a second, some steps aren't recorded, so that the video still runs in real time."""

MAX_GIF_FRAMES = 3000
"""All frames of a GIF stay in memory until the file is written."""

_FREE_CAMERA = -1  # MuJoCo's id for its default camera, which doesn't move with the robot.

_WriteFrame = Callable[[np.ndarray], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="RUN", type=Path, help="Play this run. Give the folder that ppo wrote, or its checkpoint.pt.")
    add(
        "--best",
        action="store_true",
        help="Play the run's best checkpoint instead of its last. The run must have been trained with --eval-every.",
    )
    add(
        "--env",
        metavar="ID",
        help="Allow the run to import its env from a module inside the run's own folder, which is refused otherwise. "
        "Give the module:id that the run was trained on.",
    )
    add(
        "--episodes",
        metavar="N",
        type=whole_number(most=10_000),
        help=f"Play N episodes. The default is {EVAL_EPISODES}, or 1 with --video.",
    )
    add("--video", metavar="FILE", type=Path, help="Record the episodes in this .gif or .mp4 file.")
    add("--seed", metavar="S", type=seed, help="Seed the env with S. The default is the seed that ppo evaluated with.")
    add(
        "--export",
        metavar="FILE",
        type=Path,
        help="Write the policy, with its normalisation, to this .pt2 or .onnx file. "
        "Episodes are then played only if you also pass --episodes or --video.",
    )


def run(args: argparse.Namespace) -> int:
    export_path = _check_export_path(args.export) if args.export else None
    video_path = _check_video_path(args.video) if args.video else None
    run_path = _best_checkpoint(args.path) if args.best else args.path
    checkpoint = read_run(run_path, trusted_env=args.env)
    env, policy = restore_env_and_policy(checkpoint, render=video_path is not None)
    if export_path:
        _save_program(export_policy(env, policy), export_path)
        print(f"Saved {export_path}")
        if not (args.episodes or video_path):
            return 0

    episode_count = args.episodes or (1 if video_path else EVAL_EPISODES)
    env_seed = Settings(**checkpoint["settings"]).evaluation_seed if args.seed is None else args.seed
    recorder = _recording(env, video_path) if video_path else contextlib.nullcontext()
    episodes = []
    with contextlib.closing(env), recorder as on_step:
        for episode in play_episodes(env, policy, episode_count, env_seed, on_step):
            episodes.append(episode)
            print(f"Episode {len(episodes)}: {episode}", flush=True)
    if video_path:
        print(f"Saved {video_path}")
    if episode_count > 1:
        print(summarize(episodes))
    return 0


def _best_checkpoint(path: Path) -> Path:
    """Return the `best.pt` of the run at `path`, which is the run's folder or a file in that folder."""
    path = path.expanduser()
    best = path.with_name(BEST_FILE) if path.is_file() else path / BEST_FILE
    if not best.is_file():
        raise FileNotFoundError(f"There is no {best}. Train with --eval-every, or leave --best out.")
    return best


def _check_export_path(path: Path) -> Path:
    """Raise unless an export can be written to `path`. Return the path with its `~` expanded."""
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise ValueError(f"--export writes a .pt2 or an .onnx file, and {path.name!r} is neither. Try policy.pt2.")
    if suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise ImportError("An .onnx file needs ONNX Script. Run: pip install onnxscript")
    return output_file(path, "--export")


def _save_program(program: ExportedProgram, path: Path) -> None:
    """Save `program` in the format that the suffix of `path` names."""
    if path.suffix.lower() == ".pt2":
        torch.export.save(program, path)
        return
    # A policy with state between steps takes that state as the input "memory", and returns its next value too.
    _, example_kwargs = program.example_inputs
    output_names = ["action", "next_memory"] if "memory" in example_kwargs else ["action"]
    torch.onnx.export(program, f=path, output_names=output_names, external_data=False, verbose=False)


def _check_video_path(path: Path) -> Path:
    """Raise unless a video can be written to `path`. Return the path with its `~` expanded."""
    suffix = path.suffix.lower()
    if suffix not in (".gif", ".mp4"):
        raise ValueError(f"--video writes a GIF or an MP4, and {path} ends in neither .gif nor .mp4.")
    if suffix == ".mp4" and importlib.util.find_spec("imageio_ffmpeg") is None:
        raise ImportError("An MP4 needs an encoder. Run: pip install imageio-ffmpeg. Or ask for a .gif.")
    return output_file(path, "--video")


@contextlib.contextmanager
def _recording(env: Any, path: Path) -> Iterator[Callable[..., None]]:
    """Yield a callback for `env.rollout` that records a video. The file appears only if the block succeeds."""
    env.reset()
    use_tracking_camera(env)
    # Render once, to fail early if the env can't. With no display, GLFW would warn twice before that error.
    with warnings.catch_warnings(action="ignore"):
        render_frame(env)
    steps_per_second = env.metadata.get("render_fps") or MAX_FPS
    steps_per_frame = math.ceil(steps_per_second / MAX_FPS)
    step_numbers = itertools.count()
    suffix = path.suffix.lower()
    open_writer = _gif_writer if suffix == ".gif" else _mp4_writer
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial_path = Path(folder, f"video{suffix}")
        with open_writer(partial_path, steps_per_second / steps_per_frame) as write_frame:

            def on_step(*_: object) -> None:
                if next(step_numbers) % steps_per_frame == 0:
                    write_frame(render_frame(env))

            yield on_step
            write_frame(render_frame(env))  # `rollout` doesn't call back after the last step.
        partial_path.replace(path)


def use_tracking_camera(env: Any) -> None:
    """Switch a MuJoCo env to its model's tracking camera, since a running robot soon leaves the default view."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer is not None and renderer.camera_id == _FREE_CAMERA:
        import mujoco

        # If the model has no camera called "track", this gives `_FREE_CAMERA` again.
        renderer.camera_id = mujoco.mj_name2id(renderer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")


def render_frame(env: Any) -> np.ndarray:
    """Return `env.render()`, and turn a failure into an error with advice."""
    try:
        return env.render()
    except Exception as error:
        # MuJoCo has no EGL backend on macOS, and refuses to load there with MUJOCO_GL=egl.
        can_use_egl = hasattr(env.unwrapped, "mujoco_renderer") and sys.platform != "darwin"
        advice = " With no display, install Mesa's EGL (libegl1) and set MUJOCO_GL=egl." if can_use_egl else ""
        raise RuntimeError(f"The env can't draw: {str(error).rstrip('.')}.{advice}") from error


@contextlib.contextmanager
def _gif_writer(path: Path, fps: float) -> Iterator[_WriteFrame]:
    from PIL import Image

    images: list[Image.Image] = []

    def write_frame(frame: np.ndarray) -> None:
        if len(images) == MAX_GIF_FRAMES:
            raise ValueError(
                f"A GIF holds at most {MAX_GIF_FRAMES:,} frames. Ask for an .mp4, or for fewer --episodes."
            )
        images.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))

    yield write_frame
    milliseconds = round(1000 / fps, -1)  # A GIF stores a frame's duration in steps of 10 ms.
    images[0].save(path, save_all=True, append_images=images[1:], duration=milliseconds, loop=0)


@contextlib.contextmanager
def _mp4_writer(path: Path, fps: float) -> Iterator[_WriteFrame]:
    import imageio.v2 as imageio

    # By default imageio resizes frames to multiples of 16 pixels. The codec needs only even sizes.
    with imageio.get_writer(path, fps=fps, macro_block_size=2, ffmpeg_log_level="error") as writer:
        yield writer.append_data
