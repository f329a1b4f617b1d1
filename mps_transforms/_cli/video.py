"""Records what an env draws, as a GIF or an MP4."""

from __future__ import annotations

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

from .arguments import writable

MAX_RATE = 30
"""Frames a second. A faster simulator has some of its steps left out, so that the video runs in real time."""

MAX_GIF_FRAMES = 3000
"""A GIF is held in memory until its end."""

_Writer = Callable[[np.ndarray], None]


def check_target(path: Path) -> Path:
    """`path`, if a video can be written there."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"--video writes a GIF or an MP4, and {path} ends in neither .gif nor .mp4.")
    if path.suffix.lower() == ".mp4" and importlib.util.find_spec("imageio_ffmpeg") is None:
        raise ImportError("An MP4 needs an encoder. Run: pip install imageio-ffmpeg. Or ask for a .gif.")
    return writable(path, "--video")


@contextlib.contextmanager
def recording(env: Any, path: Path) -> Iterator[Callable[..., None]]:
    """A function to call at each step. The file appears whole at the end, or not at all."""
    env.reset()
    follow_the_robot(env)
    with warnings.catch_warnings(action="ignore"):  # With no display, GLFW warns twice before the error.
        _picture(env)
    rate, steps = env.metadata.get("render_fps") or MAX_RATE, itertools.count()
    every, writer = math.ceil(rate / MAX_RATE), _gif if path.suffix.lower() == ".gif" else _mp4
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with writer(partial := Path(folder, f"video{path.suffix.lower()}"), rate / every) as write:

            def watch(*_: object) -> None:
                if next(steps) % every == 0:
                    write(_picture(env))

            yield watch
            write(_picture(env))
        partial.replace(path)


def follow_the_robot(env: Any) -> None:
    """Use a MuJoCo model's tracking camera, if it has one. A runner soon leaves the view of Gymnasium's fixed one."""
    if (renderer := getattr(env.unwrapped, "mujoco_renderer", None)) and renderer.camera_id == -1:
        import mujoco

        renderer.camera_id = mujoco.mj_name2id(renderer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")


def _picture(env: Any) -> np.ndarray:
    try:
        return env.render()
    except Exception as error:
        # MuJoCo has no EGL backend on macOS, and refuses to load there with MUJOCO_GL=egl.
        can_use_egl = hasattr(env.unwrapped, "mujoco_renderer") and sys.platform != "darwin"
        fix = " With no display, install Mesa's EGL (libegl1) and set MUJOCO_GL=egl." if can_use_egl else ""
        raise RuntimeError(f"The env can't draw: {str(error).rstrip('.')}.{fix}") from error


@contextlib.contextmanager
def _gif(path: Path, rate: float) -> Iterator[_Writer]:
    from PIL import Image

    images: list[Image.Image] = []

    def write(picture: np.ndarray) -> None:
        if len(images) == MAX_GIF_FRAMES:
            raise ValueError(
                f"A GIF holds at most {MAX_GIF_FRAMES:,} frames. Ask for an .mp4, or for fewer --episodes."
            )
        images.append(Image.fromarray(picture).quantize(method=Image.Quantize.FASTOCTREE))

    yield write
    images[0].save(path, save_all=True, append_images=images[1:], duration=round(1000 / rate, -1), loop=0)


@contextlib.contextmanager
def _mp4(path: Path, rate: float) -> Iterator[_Writer]:
    import imageio.v2 as imageio

    with imageio.get_writer(path, fps=rate, macro_block_size=2, ffmpeg_log_level="error") as writer:
        yield writer.append_data
